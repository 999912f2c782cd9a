"""A TorchRL user's `TensorDictModule` as an ensemble and as TD3's critic. Needs `pip install torchrl`."""

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP

import functional_rl as frl


def critic():
    body = MLP(in_features=4, out_features=1, num_cells=[16])
    return TensorDictModule(body, in_keys=["observation", "action"], out_keys=["state_action_value"])


# Called with plain tensors, a TensorDictModule reads them as its in_keys and returns its out_keys.
critics = frl.ensemble(critic, 3)
observations, actions = Box(-1, 1, (3,)), Box(-1, 1, (1,))
agent = frl.agents.td3(observations, actions, hidden=(16,), critic=critics)
state = agent.init(frl.key(0))
batch = frl.testing.sample_batch(agent, state, observations, frl.key(1))
state = frl.jit(agent.train_step)(state, batch)

data = TensorDict(observation=batch.obs[0], action=batch.action[0], batch_size=[8])
q = critics.apply(state.variables["critic"], data["observation"], data["action"])

# Outside jit, a TensorDict goes in too. The result leads with the members, and `data` is unchanged.
torch.testing.assert_close(critics.apply(state.variables["critic"], data)["state_action_value"], q)
assert "state_action_value" not in data

# Each trained member comes back as a TensorDictModule, for the rest of a TorchRL program.
for member, module in enumerate(frl.nets.to_modules(critics, state.variables["critic"])):
    torch.testing.assert_close(module(data.clone())["state_action_value"], q[member])
print(f"values of shape {list(q.shape)} equal those of three {type(module).__name__}s")
