"""MAML (Finn et al., 2017): first weights from which one update of a built-in agent learns a new task.

In each task an expert acts by `slope * obs + shift`. No single policy suits them all.
"""

import torch
from gymnasium.spaces import Box

import functional_rl as frl

SPACE, ADAM = Box(-1, 1, (1,)), frl.optim.adam()
AGENT = frl.agents.bc(SPACE, SPACE, hidden=(16,), optimizer=frl.optim.sgd())
START = AGENT.init(frl.key(0), lr=0.3)


def error_after_an_update(params, key):
    """On fresh observations of the task that `key` draws."""
    task_key, obs_key = frl.split(key)
    slope, shift = frl.random.uniform(task_key, (2,), -0.45, 0.45)
    seen, unseen = frl.random.uniform(obs_key, (2, 16, 1), -1, 1)
    zeros = torch.zeros(1, 16)
    batch = frl.Transition(seen[None], (slope * seen + shift)[None], zeros, zeros.bool(), seen[None])
    state = START._replace(variables={"actor": START.variables["actor"]._replace(params=params)})
    return (AGENT.act(AGENT.train_step(state, batch), unseen) - slope * unseen - shift).square().mean()


def mean_error(params, key):
    return torch.vmap(error_after_an_update, (None, 0))(params, frl.split(key, 32)).mean()


@frl.jit
def meta_train(params, keys):
    def step(carry, key):
        params, moments = carry
        return ADAM.update(torch.func.grad(mean_error)(params, key), moments, params, 0.01), None

    return frl.scan(step, (params, ADAM.init(params)), keys)[0][0]


if __name__ == "__main__":
    first = START.variables["actor"].params
    learned = meta_train(first, frl.split(frl.key(1), 300))
    before, after = (float(mean_error(params, frl.key(2))) for params in (first, learned))
    print(
        f"error on new tasks after one update: {before:.4f} from the first weights, {after:.4f} from MAML's"
    )
    assert after < before / 2
