"""A pure environment of your own: steer a puck to the centre of a table, against the wind."""

import torch
from gymnasium.spaces import Box

import functional_rl as frl


def reset(key, settings):
    place = frl.random.uniform(key, (2,), -0.8, 0.8)
    return place, place


def step(place, action, key, settings):
    gust = settings["wind"] * frl.random.normal(key, (2,))
    place = (place + 0.1 * action + gust).clamp(-1, 1)
    distance = torch.linalg.vector_norm(place)
    return place, place, -distance, distance < 0.05


PUCK = frl.pure.Env(reset, step, Box(-1, 1, (2,)), Box(-1, 1, (2,)), 50, {"wind": frl.Setting(0.01)})

if __name__ == "__main__":
    frl.testing.assert_environment_laws(PUCK, steps=10)
    loop = frl.pure.Loop(frl.agents.ddpg(PUCK.observation_space, PUCK.action_space, hidden=(32,)), PUCK)
    keys = frl.split(frl.key(0), 2)
    carry = loop.warm_up(loop.init(keys, lr=1e-2, wind=[0.0, 0.05]), 50)
    carry = frl.jit(lambda carry: loop.train(carry, 300), donate=True)(carry)
    print("mean returns without and with wind:", loop.evaluate(carry, keys, 10).mean(1).tolist())
