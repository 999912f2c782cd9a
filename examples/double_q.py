"""Clipped double Q from your own module: two critics, one forward pass, one optimizer call."""

import torch
from torch import nn

import functional_rl as frl


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, obs, action):
        return self.layers(torch.cat([obs, action], -1)).squeeze(-1)


critics = frl.ensemble(Critic, 2)
optimizer = frl.optim.per_member(frl.optim.adam())


@frl.jit
def update(online, target, moments, key):
    # Every step pays 1 and none ends, so at gamma 0.5 every value is 2.
    obs, next_obs = frl.random.normal(key, (2, 64, 3))
    action, next_action = frl.random.uniform(frl.fold_in(key, 0), (2, 64, 1), -1, 1)
    wanted = 1 + 0.5 * frl.ops.minimum(critics.apply(target, next_obs, next_action))

    def loss(params):
        q = critics.apply(online._replace(params=params), obs, action)  # [2, 64]
        return (q - wanted).square().mean(1).sum(), q.mean(1)  # mean over rows, sum over members

    grads, q = torch.func.grad(loss, has_aux=True)(online.params)
    params, moments = optimizer.update(grads, moments, online.params, 1e-2)
    online = online._replace(params=params)
    return online, frl.ops.polyak(target, online, 0.2), moments, q


online = target = critics.init(frl.key(0))
moments = optimizer.init(online.params)
for key in frl.split(frl.key(1), 150):
    online, target, moments, q = update(online, target, moments, key)

print(f"the critics estimate {q[0]:.2f} and {q[1]:.2f}; the true value is 2")
assert (q - 2).abs().max() < 0.1
