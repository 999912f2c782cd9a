"""An ensemble as one `nn.Module` in an ordinary `torch.optim` loop."""

import torch
from torch import nn

import functional_rl as frl


def regressor():
    return nn.Sequential(nn.Linear(1, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1))


networks = frl.ensemble(regressor, 5)
model = frl.nets.to_module(networks, networks.init(frl.key(0)), key=frl.key(1)).train()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

x = torch.linspace(-1, 1, 64).unsqueeze(1)
for _ in range(100):
    optimizer.zero_grad()
    loss = (model(x) - x.square()).square().mean((1, 2)).sum()  # model(x) is [5, 64, 1]
    loss.backward()
    optimizer.step()

with torch.no_grad():
    error = (model.eval()(x) - x.square()).abs().mean()
    inside, outside = model(torch.tensor([[0.5], [5.0]])).std(0).flatten()
print(f"mean error {error:.3f}; the members spread {inside:.3f} inside the data and {outside:.3f} outside it")
assert error < 0.1 and outside > 3 * inside
