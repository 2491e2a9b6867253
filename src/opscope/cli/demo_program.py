"""Train a small classifier. It has one of the most common leaks in PyTorch programs."""

import torch
from torch import nn


class Meter:
    def __init__(self) -> None:
        self.total, self.count = torch.zeros(()), 0

    def update(self, value: torch.Tensor) -> None:
        self.total = self.total + value
        self.count += 1


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1000))
    optimizer = torch.optim.Adam(model.parameters())
    confidence = Meter()
    for _ in range(30):
        inputs = torch.randn(256, 64)
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, inputs.argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        confidence.update(logits.softmax(dim=1).amax(dim=1).mean())
    mean = confidence.total.item() / confidence.count
    print(f"loss {loss.item():.3f}, mean confidence {mean:.3f}")


if __name__ == "__main__":
    main()
