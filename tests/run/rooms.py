"""One small task and one small agent that fit every kind of run, so that all can be held to one standard."""

import dataclasses

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import functional_rl as frl
from tests.run.toys import toy

LENGTH, GOAL = 5, 9.0
# Each goes wrong in an episode's third step.
FAULTS = {"none": 0.0, "mask": 1.0, "outside": 2.0, "reward": 3.0}
ENTRIES = {
    "achieved_goal": Box(-99, 99, (1,)),
    "desired_goal": Box(-99, 99, (1,)),
    "action_mask": MultiBinary(2),
    "room": Discrete(3),
}


class Rooms(gym.Env):
    """The step number n of an episode costs n. The reward is the distance to the goal, over -16."""

    action_space = Discrete(2)

    def __init__(self, fault="none", image=False):
        self.fault = fault
        self.observation_space = Dict(ENTRIES | ({"image": Box(0, 255, (16, 16), np.uint8)} if image else {}))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = int(self.np_random.integers(4)), 0
        return self.shown("none"), {}

    def shown(self, fault):
        obs = {
            "achieved_goal": np.float32([self.place + 90 * (fault == "reward")]),
            "desired_goal": np.float32([GOAL]),
            "action_mask": np.int8([fault != "mask"] * 2),
            "room": 7 if fault == "outside" else self.steps % 3,
            "image": np.full((16, 16), self.place, np.uint8),
        }
        return {name: obs[name] for name in self.observation_space}

    def step(self, action):
        self.place, self.steps = self.place + int(action), self.steps + 1
        obs = self.shown(self.fault if self.steps == 3 else "none")
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, float(reward), False, self.steps == LENGTH, {"cost": self.steps}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0] / 16


def pure_rooms(fault="none"):
    def shown(place, steps, fault):
        return {
            "achieved_goal": (place + 90.0 * (fault == FAULTS["reward"]))[None],
            "desired_goal": torch.tensor([GOAL]),
            "action_mask": (fault != FAULTS["mask"]).expand(2),
            "room": torch.where(fault == FAULTS["outside"], 7, steps % 3),
        }

    def reset(key, settings):
        place, steps = frl.random.integers(key, (), 0, 4), torch.tensor(0)
        return (place, steps), shown(place, steps, settings["fault"] * 0)

    def step(state, action, key, settings):
        place, steps = state[0] + action, state[1] + 1
        obs = shown(place, steps, settings["fault"] * (steps == 3))
        reward = -(obs["achieved_goal"][0] - GOAL).abs() / 16
        return (place, steps), obs, reward, False, {"cost": steps, "unasked": -steps}

    return frl.pure.Env(
        reset, step, Dict(ENTRIES), Discrete(2), LENGTH, {"fault": frl.Setting(FAULTS[fault])}
    )


def recorded(fault="none", episodes=6):
    """A data set of the task."""
    env, steps = Rooms(fault), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for step in range(LENGTH):
            after, reward, _, ended, info = env.step(action := (episode + step) % 2)
            steps.append((obs, action, reward, after, ended, info["cost"]))
            obs = after
    obs, actions, rewards, after, ended, costs = frl.tree.map(lambda *column: np.stack(column), *steps)
    columns = {"observations": obs, "actions": actions, "rewards": rewards, "next_observations": after}
    columns |= {"terminals": np.zeros_like(ended), "timeouts": ended, "cost": costs}
    return frl.data.load_dataset(columns, env.observation_space, env.action_space, signals=("cost",))


def walker(learns_from="replay", **changes):
    """The toy, whose weight takes in every field of every batch, with choices, a mask and a cost."""

    def act(state, obs, key=None):
        return (state.variables["toy"].params["weight"] * 1000 + obs["room"]).long() % 2

    def explore(state, carry, obs, key):
        carry = carry / 2 + key[0] % 4
        return (act(state, obs) + carry[:, 0].long()) % 2, (), carry

    own = {"act": act, "explore": explore, "action_mask": lambda obs: obs["action_mask"].bool()}
    own["init_carry"] = lambda state, obs, key: torch.zeros(len(obs["room"]), 1)
    return dataclasses.replace(toy(learns_from), **{**own, "signals": ("cost",), **changes})


class Latest:
    """A replay of a user's own, which keeps what it is given and draws from the last three steps."""

    device, compiles = torch.device("cpu"), False

    def __init__(self, example, capacity):
        self.steps = [frl.tree.map(torch.zeros_like, example)] * 3

    def add(self, transitions, valid):
        self.steps = [*self.steps[1:], transitions]

    def draw(self, keys, shape):
        return frl.random.integers(keys, shape, 0, 3)

    def gather(self, rows):
        member = torch.arange(len(rows)).view(-1, 1, 1)
        return frl.tree.map(lambda x: x[rows, member, 0], frl.tree.stack(self.steps))

    def end_episodes(self, ended):
        pass

    def snapshot(self, files):
        return files.write("latest", self.steps)

    def restore(self, files, snapshot):
        self.steps = frl.checkpoint.fill(self.steps, files.read(snapshot), "the replay")


class Newest(frl.data.PrioritizedReplay):
    """A subclass, whose draws are compiled."""

    def draw(self, keys, shape):
        return torch.maximum(super().draw(keys, shape), super().draw(frl.random.fold_in(keys, 1), shape))
