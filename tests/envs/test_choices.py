"""A run stops at an observation outside its discrete space, and before it acts under an empty mask."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

import functional_rl as frl
from tests.run.toys import train

DQN = frl.Recipe("dqn", {"hidden": [2]})
SHORT = {"steps": 12, "warmup": 4, "batch_size": 2}
# Each space, a value inside it, and one with a 3 where none may be.
SPACES = {
    "discrete": (Discrete(2, start=1), 2, 3),
    "below": (Discrete(2, start=4), 4, 3),
    "multidiscrete": (MultiDiscrete([4, 3]), [3, 2], [0, 3]),
    "multibinary": (MultiBinary(200), [1] * 200, [0] * 199 + [3]),
    "nested": (Dict(x=Tuple([Box(0, 1, ()), Discrete(3)])), {"x": (3.0, 2)}, {"x": (0.0, 3)}),
}


def leaving(space, inside, outside, at_reset=False):
    class Leaving(gym.Env):
        """That of the seed 1 leaves its space at its eighth step, or at the reset after it."""

        observation_space, action_space = space, Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.left = self.left if seed is None else 8 if seed == 2 << 16 else -1
            return outside if at_reset and not self.left else inside, {}

        def step(self, action):
            self.left -= 1
            return inside if self.left or at_reset else outside, 0.0, self.left % 4 == 0, False, {}

    return Leaving


@pytest.mark.parametrize("at_reset", [False, True])
@pytest.mark.parametrize("name", SPACES)
def test_each_discrete_space_is_checked_at_every_step(name, at_reset):
    with frl.envs.Environments(leaving(*SPACES[name], at_reset), [0, 1]) as envs:
        envs.reset()
        for _ in range(7):
            envs.step(np.zeros((2, 1), int))
        with pytest.raises(frl.InputError, match="observation with 3, outside its space"):
            envs.step(np.zeros((2, 1), int))


@pytest.mark.parametrize("how", ["plain", "workers", "vector"])
def test_the_run_names_the_member_and_is_saved(tmp_path, how):
    plain = leaving(*SPACES["discrete"])
    env = (lambda: SyncVectorEnv([plain])) if how == "vector" else plain
    with pytest.raises(frl.InputError, match=r"(?s)member 1 failed after step [78].*Widen.*Saved at step"):
        train(tmp_path, DQN, env, workers=int(how == "workers"), **SHORT)


@pytest.mark.parametrize("space", [Discrete(3, start=1), Box(1, 3, (), int)])
def test_the_advice_works(tmp_path, space):
    assert train(tmp_path, DQN, leaving(space, np.array(2), np.array(3)), **SHORT).state.step.all()


def test_a_players_space_is_checked_too():
    class Pair:
        possible_agents = agents = ("left", "right")

        def observation_space(self, name):
            return MultiDiscrete([2, 2])

        def action_space(self, name):
            return Discrete(2)

        def reset(self, seed=None, options=None):
            return {"left": np.array([0, 1]), "right": np.array([2, 1])}, {}

        def close(self):
            pass

    with frl.envs.Environments(Pair, [0]) as envs, pytest.raises(frl.InputError, match="with 2, outside"):
        envs.reset()


def test_a_simulator_of_tensors_is_checked_too(tmp_path):
    class Counter:
        device = "cpu"

        def __init__(self, seeds):
            self.count = torch.zeros(len(seeds), dtype=torch.int64)

        def get_observations(self):
            return self.count

        def step(self, action):
            self.count += 1
            return self.count, self.count * 0.0, self.count * 0, {}

    with pytest.raises(frl.InputError, match=r"(?s)with 7, outside its space Discrete\(7\).*after step 6"):
        train(tmp_path, DQN, frl.envs.Batched(Counter, Discrete(7), Discrete(2)), **SHORT)


def pure_counter(max_steps):
    def step(count, action, key, settings):
        return count + 1, count + 1, 0.0, False

    return frl.pure.Env(lambda key, settings: (key[0] * 0,) * 2, step, Discrete(7), Discrete(2), max_steps)


@pytest.mark.parametrize(("trained", "scored", "jit"), [(7, 6, False), (7, 6, True), (6, 8, False)])
def test_a_pure_environment_is_checked_too(tmp_path, trained, scored, jit):
    with pytest.raises(frl.InputError, match=r"member 0 returned an observation with 7, outside"):
        train(tmp_path, DQN, pure_counter(trained), eval_env=pure_counter(scored), jit=jit, **SHORT)
    assert not (tmp_path / "eval.csv").exists()


class TakeAll(gym.Env):
    """Each of three items can be taken once. Unless it `ends` when none is left, its mask is then empty."""

    observation_space, action_space = Dict(action_mask=MultiBinary(3)), Discrete(3)

    def __init__(self, ends=True):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        self.left = np.ones(3, np.int8)
        return {"action_mask": self.left.copy()}, {}

    def step(self, action):
        assert self.left[action]
        self.left[action] = 0
        return {"action_mask": self.left.copy()}, 1.0, self.ends and not self.left.any(), False, {}


@pytest.mark.parametrize("loop", [{}, {"overlap": 1}])
def test_the_mask_of_a_filler_step_may_be_empty(tmp_path, loop):
    options = {"action_masks": True, "eval_episodes": 12, **SHORT, **loop}
    assert train(tmp_path, DQN, lambda: SyncVectorEnv([TakeAll]), **options).returns.tolist() == [3, 3]


@pytest.mark.parametrize("loop", [{}, {"overlap": 1}, {"jit": True}])
def test_no_action_is_sent_under_an_empty_mask(tmp_path, loop):
    with pytest.raises(frl.InputError, match="member 0 allowed no action at step 4"):
        train(
            tmp_path, DQN, lambda: SyncVectorEnv([lambda: TakeAll(False)]), action_masks=True, **SHORT, **loop
        )
