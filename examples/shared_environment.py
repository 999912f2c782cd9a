"""Three independent learners in one PettingZoo parallel environment. Needs `pip install pettingzoo`."""

import numpy as np
import torch
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

import functional_rl as frl

SEATS = {"left": -0.5, "middle": 0.0, "right": 0.5}
SPACE = Box(-1, 1, (1,))


class Bench(ParallelEnv):
    """Each player picks a place, and wants it near its own seat and a little near the others."""

    possible_agents = tuple(SEATS)

    def observation_space(self, agent):
        return SPACE

    def action_space(self, agent):
        return SPACE

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {name: np.ones(1, np.float32) for name in SEATS}, {name: {} for name in SEATS}

    def step(self, actions):
        centre = np.mean(list(actions.values()))
        rewards = {n: -10 * (x[0] - SEATS[n]) ** 2 - (x[0] - centre) ** 2 for n, x in actions.items()}
        obs, infos = self.reset()
        self.agents = []
        return obs, rewards, dict.fromkeys(SEATS, True), dict.fromkeys(SEATS, False), infos


env = Bench()
names = env.possible_agents


def stacked(by_name):
    """PettingZoo's dict, as a tensor that leads with the players in a fixed order."""
    return torch.as_tensor(np.stack([by_name[name] for name in names]))


spaces = env.observation_space(names[0]), env.action_space(names[0])
agent = frl.agents.sac(*spaces, hidden=(32, 32), policy_delay=4)
many = frl.population(agent)
states = many.init(frl.split(frl.key(0), len(names)), lr=[3e-3, 3.5e-3, 4e-3])
act, learn = frl.jit(many.act), frl.jit(many.train_step)

obs, history = stacked(env.reset()[0]), []
for key in frl.split(frl.key(1), 180):
    action = act(states, obs[:, None], frl.split(key, len(names)))[:, 0]
    next_obs, reward, terminated = map(stacked, env.step(dict(zip(names, action.numpy(), strict=True)))[:3])
    history.append(frl.Transition(obs, action, reward.float(), terminated, next_obs))
    if len(history) > 50:
        rows = frl.random.integers(frl.fold_in(key, 0), (agent.updates_per_call, 32), 0, len(history))
        batches = frl.tree.map(lambda x: x.movedim(2, 0), frl.tree.take(frl.tree.stack(history), rows))
        states = learn(states, batches)
    obs = next_obs if env.agents else stacked(env.reset()[0])

places = many.act(states, obs[:, None]).flatten()
for name, place in zip(names, places, strict=True):
    print(f"{name:>6} has its seat at {SEATS[name]:+.1f} and chooses {place:+.2f}")
assert (places - stacked(SEATS)).abs().max() < 0.25
