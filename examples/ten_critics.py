"""Ten critics: reductions, an agent that uses them, resetting some, and taking some out."""

import torch
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.01), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, obs, action):
        return self.layers(torch.cat([obs, action], -1)).squeeze(-1)


observations, actions = Box(-1, 1, (3,)), Box(-1, 1, (1,))
critics = frl.ensemble(Critic, 10)
agent = frl.agents.td3(
    observations, actions, hidden=(16,), critic=critics, reduction=frl.ops.random_subset(2)
)
state = agent.init(frl.key(0))
batch = frl.testing.sample_batch(agent, state, observations, frl.key(1))
state = agent.train_step(state, batch)

obs, action = batch.obs[0], batch.action[0]
q = critics.apply(state.variables["critic"], obs, action)  # [10, B]
for name, reduce in {
    "minimum": frl.ops.minimum,
    "minimum of a random two": frl.ops.random_subset(2),
    "mean minus one deviation": frl.ops.mean_plus_std(-1.0),
    "mean": frl.ops.mean,
}.items():
    print(f"{name:>25}: {reduce(q, frl.key(2)).mean():+.3f}")

# Critics 0 and 3 start again, with their targets and Adam's moments.
state = frl.reset_members(state, agent.init(frl.key(3)), [0, 3], network="critic")
changed = (critics.apply(state.variables["critic"], obs, action) != q).any(1)
assert changed.nonzero().flatten().tolist() == [0, 3]

# Members come out as instances of Critic, and trained modules go back in.
modules = frl.nets.to_modules(critics, state.variables["critic"], [1, 2])
pair = frl.ensemble(modules)
torch.testing.assert_close(modules[0](obs, action), q[1])
torch.testing.assert_close(pair.apply(pair.init(frl.key(0)), obs, action), q[1:3])
