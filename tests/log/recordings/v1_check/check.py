import torch

weight = torch.ones(8, requires_grad=True)
loss = (weight - 2).log().sum()
loss.backward()
print(loss.item())
