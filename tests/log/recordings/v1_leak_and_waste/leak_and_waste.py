import torch
from torch import nn

model = nn.Linear(64, 64, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
raw = torch.randn(16384, 64)
scale = raw.std()
kept = []
for step in range(8):
    output = model(torch.randn(1024, 64) / scale)
    output.mean().backward()
    optimizer.step()
    kept.append(output.detach())
