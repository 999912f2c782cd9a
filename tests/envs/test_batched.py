"""One simulator for all members: the real EnvPool, and one of tensors under each known contract."""

import functools
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import functional_rl as frl
from tests.run.toys import rows, stopped, toy, train

SPACES = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))


class Belts:
    """Each environment observes its steps and the sum of its actions. Odd ones last 2 steps, others 3."""

    device = torch.device("cpu")

    def __init__(self, seeds, final="final_obs"):
        self.num_envs, self.final = len(seeds), final
        self.obs, self.falls = torch.zeros(len(seeds), 2), torch.arange(len(seeds)) % 2 == 1

    def reset(self, seed=None):
        return self.obs.zero_(), {}

    def step(self, action):
        self.obs += torch.cat([torch.ones_like(action), action], 1)
        last, terminated, truncated = (
            self.obs.clone(),
            self.falls & (self.obs[:, 0] == 2),
            self.obs[:, 0] == 3,
        )
        self.obs[terminated | truncated] = 0
        return self.obs, last[:, 0], terminated, truncated, {self.final: last} if self.final else {}


class LeggedBelts(Belts):
    """The contract of rsl_rl."""

    reset = None

    def get_observations(self):
        return self.obs

    def step(self, action):
        obs, reward, terminated, truncated, extras = super().step(action)
        return obs, reward, (terminated | truncated).long(), {**extras, "time_outs": truncated}


def stored(out, member):
    return frl.data.load_dataset(next(out.glob(f"replay-{member}-*.npz"))).transitions


@pytest.mark.parametrize("kind", [Belts, LeggedBelts])
@pytest.mark.parametrize("final", ["final_obs", "final_observation", None])
def test_a_simulator_of_tensors_trains_and_is_evaluated(tmp_path, kind, final):
    env = frl.envs.Batched(functools.partial(kind, final=final), *SPACES)
    result = train(tmp_path, env=env, steps=6, save_replay=True, jit=True)
    assert result.returns.tolist() == [6, 3] and result.state.step.tolist() == [2, 2]
    for member, (length, flag) in enumerate([(3, "truncated"), (2, "terminated")]):
        # Without its last observation, the step that reaches a time limit is left out.
        length -= flag == "truncated" and not final
        steps = stored(tmp_path, member)
        count = torch.arange(6 if final or member else 4) % length
        assert steps.obs[:, 0].tolist() == count.tolist() and steps.reward.tolist() == (count + 1).tolist()
        ended = count == length - 1
        assert torch.equal(getattr(steps, flag), ended)
        assert (steps.terminated & steps.truncated).sum() == 0
        expected = steps.obs + torch.cat([torch.ones(len(count), 1), steps.action], 1)
        # After a true end, it is never valued, and the one before it stands in.
        stands_in = steps.terminated[:, None] & (not final)
        torch.testing.assert_close(steps.next_obs, torch.where(stands_in, steps.obs, expected))


def test_a_step_of_a_simulator_of_tensors_never_goes_through_numpy():
    with frl.envs.Environments(frl.envs.Batched(Belts, *SPACES), [0, 1], num_envs=3) as envs:
        envs.reset()
        refuse = mock.Mock(side_effect=AssertionError)
        with mock.patch.multiple(torch.Tensor, numpy=refuse, item=refuse, tolist=refuse, __bool__=refuse):
            envs._advance()
        assert envs._buffers.tensors.obs[0][..., 0].tolist() == [[1] * 3] * 2


def test_a_simulator_that_cannot_exist_twice_is_made_once(tmp_path):
    make = mock.Mock(side_effect=Belts, spec=[])
    result = train(tmp_path, env=frl.envs.Batched(make, *SPACES, evaluates=False))
    assert make.call_count == 1 and result.returns is None
    assert [float(x["episode_return"]) for x in rows(tmp_path / "metrics.csv")][:2] == [6, 3]


def test_a_resumed_simulator_starts_new_episodes_and_says_so(tmp_path):
    env = frl.envs.Batched(Belts, *SPACES)
    with stopped(13):
        train(tmp_path, env=env)
    with pytest.warns(UserWarning, match="2 of the environments could not be restored"):
        assert frl.resume(tmp_path, toy(), env, quiet=True).state.step.tolist() == [20, 20]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda seeds: Belts([*seeds, 0]), "made for 2 seeds, but has 3"),
        (
            lambda seeds: type("Wide", (Belts,), {"reset": lambda *_, **__: (torch.zeros(2, 3), {})})(seeds),
            r"\[2, 2\]",
        ),
    ],
)
def test_a_simulator_of_another_size_is_refused(tmp_path, make, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path, env=frl.envs.Batched(make, *SPACES))


def test_envpool_stores_the_steps_of_gymnasiums_task_and_no_filler(tmp_path):
    pytest.importorskip("envpool")
    options = {"steps": 24, "num_envs": 2, "env_kwargs": {"max_episode_steps": 3}, "save_replay": True}
    recipe = frl.Recipe("ddpg", {"hidden": [4]})
    for seeds in (1, 2):
        train(tmp_path / str(seeds), recipe, "envpool/Pendulum-v1", seeds=seeds, warmup=24, **options)
    steps, reference = stored(tmp_path / "2", 0), gym.make("Pendulum-v1").unwrapped
    assert len(steps.reward) == 18 and steps.truncated.sum() == 6 and not steps.terminated.any()
    for (cos, sin, spin), action, reward, _, next_obs in zip(*(x.numpy() for x in steps[:5]), strict=True):
        reference.state = np.array([np.arctan2(sin, cos), spin])
        np.testing.assert_allclose(
            np.append(*reference.step(action)[:2]), np.append(next_obs, reward), atol=1e-4
        )
    frl.testing.assert_trees_equal(stored(tmp_path / "1", 0), steps)
    assert not torch.equal(stored(tmp_path / "2", 1).obs[0], steps.obs[0])


def test_envpool_trains_ppo_and_repeats_its_evaluation_episodes(tmp_path):
    pytest.importorskip("envpool")
    recipe = frl.Recipe("ppo", {"hidden": [4], "epochs": 1})
    train(tmp_path, recipe, "envpool/CartPole-v1", rollout_steps=12, eval_episodes=3, settings={"lr": 0.0})
    returns = [float(x["return"]) for x in rows(tmp_path / "eval.csv")]
    assert returns[:2] == returns[2:] and min(returns) >= 8


@pytest.mark.parametrize(
    ("name", "options"), [("Nothing-v0", {}), ("CartPole-v1", {"env_kwargs": {"seed": 1}})]
)
def test_envpool_refuses_bad_input(tmp_path, name, options):
    pytest.importorskip("envpool")
    with pytest.raises(frl.InputError, match=r"cannot make the environment|sets EnvPool's seed"):
        train(tmp_path, env=f"envpool/{name}", **options)


class LateBelts(Belts):
    """It resets on the next step, as Gymnasium's vector environments do."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def step(self, action):
        ended = self.obs[:, 0] == 3
        self.obs = (self.obs + torch.cat([torch.ones_like(action), action], 1)) * ~ended[:, None]
        return self.obs, self.obs[:, 0], ended & False, self.obs[:, 0] == 3, {}


def test_a_simulator_of_tensors_that_resets_on_the_next_step(tmp_path):
    result = train(
        tmp_path, env=frl.envs.Batched(LateBelts, *SPACES), steps=8, save_replay=True, eval_episodes=12
    )
    steps = stored(tmp_path, 0)
    assert steps.obs[:, 0].tolist() == (steps.next_obs[:, 0] - 1).tolist() == [0, 1, 2] * 2
    assert result.returns.tolist() == [6, 6]


class Endless(Belts):
    def step(self, action):
        self.obs += 1
        return self.obs, self.obs[:, 0], self.falls & False, self.falls & False, {}


def test_the_rest_of_an_episode_that_was_cut_is_not_scored_as_another(tmp_path):
    with pytest.warns(UserWarning, match="cut at 5 steps"):
        result = train(tmp_path, env=frl.envs.Batched(Endless, *SPACES), eval_episodes=25, eval_max_steps=5)
    assert result.returns.tolist() == [15, 15]


def test_members_play_the_same_episodes_in_a_simulator_that_takes_one_seed(tmp_path):
    env = frl.envs.Batched(Belts, *SPACES)
    assert train(tmp_path / "own", eval_env=env).returns.tolist() == [6, 3]
    assert train(tmp_path / "common", eval_env=env, common_episodes=True).returns.tolist() == [6, 6]


def test_a_simulator_that_cannot_be_made_for_each_member_is_refused_with_advice(tmp_path):
    def scarce(seeds):
        assert len(seeds) > 1, "no licence left"
        return Belts(seeds)

    with pytest.raises(frl.InputError, match=r"(?s)no licence left.*leave out common_episodes"):
        train(tmp_path, env=frl.envs.Batched(scarce, *SPACES), common_episodes=True)
    assert train(tmp_path, env=frl.envs.Batched(scarce, *SPACES)).returns.tolist() == [6, 3]
