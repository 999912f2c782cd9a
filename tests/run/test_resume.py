import functools
import itertools
import os
import pickle
import signal
import time
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl._base.memory import check_fits
from functional_rl._compiler.cuda import without_garbage_collection
from functional_rl.testing import assert_trees_equal
from tests.run.toys import (
    WALK,
    Crash,
    Walk,
    at_step,
    columns,
    contents,
    results,
    rows,
    stopped,
    toy,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:.*could not be restored")

RICH_REPLAY = {"n_step": 3, "prioritized": True, "num_envs": 2, "replay_size": 10}
TOYS = {
    "wrapped-ring": ("replay", {"replay_size": 7, "utd": 0.7, "normalize_observations": True}),
    "ring-smaller-than-an-interval": ("replay", {"replay_size": 3, "n_step": 2, "frame_stack": 2}),
    "n-step-prioritized-on-disk": ("replay", {**RICH_REPLAY, "replay_dir": "ring", "save_replay": True}),
    "overlapped": ("replay", {**RICH_REPLAY, "overlap": 1, "normalize_observations": True}),
    "rollouts": ("rollouts", {"num_envs": 2, "anneal_lr": True, "normalize_rewards": True}),
    "offline": ("dataset", {"dataset": "data.npz", "normalize_observations": True}),
    "pbt": ("replay", {"pbt_every": 6, "settings": {"lr": [0.5, 1000]}}),
}


@pytest.fixture(autouse=True)
def in_a_folder_with_a_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **columns())


def check_exact(tmp_path, stops, agent, env=WALK, **options):
    """Stop one run again and again, and compare it with one that never stopped."""
    whole, pieces = tmp_path / "whole", tmp_path / "pieces"
    expected = train(whole, agent, env, **options)
    go = functools.partial(train, pieces, agent, env, **options)
    for step, how in stops:
        with stopped(step, how):
            go()
        go = functools.partial(
            frl.resume, pieces, agent if isinstance(agent, frl.Agent) else None, env, quiet=True
        )
    found = go()
    assert results(pieces) == results(whole)
    assert found.diverged == expected.diverged
    np.testing.assert_array_equal(found.returns, expected.returns)
    for path in whole.glob("*.npz"):
        assert_trees_equal(*(frl.data.load_dataset(x).transitions for x in (path, pieces / path.name)))


@pytest.mark.parametrize("name", TOYS)
@pytest.mark.slow_unless("wrapped-ring|rollouts|dataset")
def test_a_signal_at_every_step_changes_nothing(tmp_path, name):
    kind, options = TOYS[name]
    stride = options.get("num_envs", 1)
    stops = zip(range(stride, 25, stride), itertools.cycle([signal.SIGTERM, signal.SIGINT]))
    check_exact(tmp_path, stops, toy(kind, 2), **options)


@pytest.mark.parametrize("name", TOYS)
@pytest.mark.slow_unless("wrapped-ring|rollouts|dataset")
def test_crashes_between_checkpoints_change_nothing(tmp_path, name):
    kind, options = TOYS[name]
    check_exact(tmp_path, [(step, Crash) for step in (2, 7, 13, 14, 19, 24)], toy(kind, 2), **options)


@pytest.mark.parametrize(
    ("algorithm", "arguments", "options"),
    [
        ("td3", {"exploration": "ou"}, {"warmup": 2, "batch_size": 4, "utd": 0.5}),
        ("td3", {}, {"env": "Hopper-v5", "warmup": 6, "batch_size": 4}),
        ("sac", {}, {"warmup": 4, "batch_size": 4, "utd": 0.5, **RICH_REPLAY}),
        ("ppo", {"epochs": 1}, {"env": "CartPole-v1", "rollout_steps": 6}),
        ("iql", {}, {"dataset": "data.npz", "env": None, "batch_size": 4}),
    ],
    ids=["ou", "hopper", "sac", "ppo", "iql"],
)
@pytest.mark.slow_unless("sac|ppo")
def test_a_built_in_algorithm_resumes_exactly_from_its_folder(tmp_path, algorithm, arguments, options):
    if options.get("env") == "Hopper-v5":
        pytest.importorskip("mujoco")
    recipe = frl.Recipe(algorithm, {"hidden": [4], **arguments})
    check_exact(tmp_path, [(4, signal.SIGTERM), (8, signal.SIGINT)], recipe, steps=12, **options)


def test_a_traced_run_resumes_exactly(tmp_path):
    check_exact(tmp_path, [(14, signal.SIGTERM)], toy(), jit=True, **RICH_REPLAY)


def test_overlapping_in_a_thread_resumes_exactly(tmp_path):
    check_exact(tmp_path, [(12, signal.SIGTERM), (18, Crash)], toy(), jit=True, overlap=3)


def test_workers_resume_exactly(tmp_path):
    check_exact(tmp_path, [(8, signal.SIGINT), (18, Crash)], toy(), env_workers=True, num_envs=2)


class Interrupting(Walk):
    """The second worker signals the run in mid-step, when the first has most likely answered."""

    run = os.getpid()

    def step(self, action):
        # By its number, and only from a worker: the run also steps copies in its own process.
        if self.np_random_seed == 1 and os.getppid() == self.run:
            time.sleep(0.2)
            os.kill(self.run, signal.SIGTERM)
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*waiting for a pending call")
def test_a_run_that_stops_at_once_does_not_wait_for_its_workers_for_ever(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, env=Interrupting, seeds=1, num_envs=2, env_workers=True, checkpoint_every=0)


def test_a_simulator_resumes_in_a_later_episode(tmp_path):
    pytest.importorskip("mujoco")

    def hopper():
        return gym.make("Hopper-v5", max_episode_steps=7)

    check_exact(tmp_path, [(17, signal.SIGTERM)], frl.Recipe("td3", {"hidden": [4]}), hopper, warmup=22)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_very_step_and_leaves_the_handlers_as_they_were(tmp_path, how, capsys):
    before = signal.getsignal(how)
    with stopped(13, how) as caught:
        train(tmp_path, quiet=False)
    assert "Saved at step 13." in capsys.readouterr().out
    assert getattr(caught.value, "code", 143) == 143
    assert signal.getsignal(how) is before
    frl.resume(tmp_path, toy())
    assert "Resuming from step 13." in capsys.readouterr().out


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_the_users_own_handler_is_called_once_the_run_is_saved(tmp_path, how, capsys):
    seen = []
    before = signal.signal(how, lambda number, frame: seen.append((number, capsys.readouterr().out)))
    try:
        with stopped(13, how):
            train(tmp_path, quiet=False)
    finally:
        signal.signal(how, before)
    assert [(number, "Saved at step 13." in output) for number, output in seen] == [(how, True)]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("options", [{}, {**RICH_REPLAY, "overlap": 1}], ids=["plain", "rich"])
def test_a_finished_run_frees_its_replay(tmp_path, monkeypatch, options, jit):
    columns, allocate = [], frl.data.Replay._allocate

    def noting(*args):
        columns.append(weakref.ref((column := allocate(*args)).untyped_storage()))
        return column

    monkeypatch.setattr(frl.data.Replay, "_allocate", noting)
    with without_garbage_collection():
        train(tmp_path, jit=jit, **options)
        if jit:
            # The tracer's graphs hold cycles, so a check of free memory collects first.
            with pytest.raises(frl.InputError):
                check_fits("all", 1 << 60, torch.device("cpu"), "")
        assert columns and [column for column in columns if column() is not None] == []


@pytest.mark.parametrize(("how", "saved"), [(signal.SIGTERM, 13), (signal.SIGINT, 10)])
def test_only_a_second_ctrl_c_does_not_wait_for_the_checkpoint(tmp_path, how, saved, capsys):
    twice = at_step(13, lambda: [signal.raise_signal(how) for _ in range(2)])
    with twice, pytest.raises((SystemExit, KeyboardInterrupt)):
        train(tmp_path)
    frl.resume(tmp_path, toy())
    assert f"Resuming from step {saved}." in capsys.readouterr().out


def test_resuming_a_finished_run_changes_no_file(tmp_path):
    first = train(tmp_path)
    before = contents(tmp_path)
    again = frl.resume(tmp_path, toy(), quiet=True)
    assert contents(tmp_path) == before
    assert again.returns.tolist() == first.returns.tolist()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("replay", {"n_step": 3, "num_envs": 2}),
        ("replay", {"n_step": 2, "replay_size": 17, "prioritized": True, "priority_beta": 1.0}),
        ("rollouts", {"rollout_steps": 5}),
        ("dataset", {"dataset": "data.npz"}),
    ],
)
def test_an_extended_run_is_the_longer_run(tmp_path, kind, options):
    train(tmp_path / "long", toy(kind), steps=36, **options)
    train(tmp_path / "short", toy(kind), steps=12, **options)
    with stopped(21, Crash):
        frl.resume(tmp_path / "short", toy(kind), steps=24, quiet=True)
    frl.resume(tmp_path / "short", toy(kind), quiet=True)
    assert rows(tmp_path / "short/eval.csv")[-1]["step"] == "24"
    frl.resume(tmp_path / "short", toy(kind), steps=36, quiet=True)
    assert results(tmp_path / "short") == results(tmp_path / "long")


class Remembering(Walk):
    """Counts its steps across episodes, which replaying one episode cannot bring back."""

    def __init__(self, shown_in):
        self.shown_in, self.total = shown_in, 0

    def step(self, action):
        self.total += 1
        result = list(super().step(action))
        result[self.shown_in] += self.total
        return tuple(result)


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        (lambda: gym.wrappers.TimeLimit(Remembering(0), 3), "replay"),
        (lambda: gym.wrappers.TimeLimit(Remembering(1), 3), "rollouts"),
        (lambda: gym.vector.SyncVectorEnv([Walk]), "replay"),
    ],
    ids=["observations", "rewards", "vector"],
)
def test_an_environment_that_cannot_be_restored_is_announced(tmp_path, env, kind):
    with stopped(14):
        train(tmp_path, toy(kind), env)
    with pytest.warns(UserWarning, match="2 of the environments could not be restored"):
        result = frl.resume(tmp_path, toy(kind), env, quiet=True)
    assert np.isfinite(result.returns).all()
    assert [x["step"] for x in rows(tmp_path / "eval.csv")] == ["12", "12", "24", "24"]


class Legacy(Walk):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()


class Precise(Walk):
    """Its result depends on the dtype of the action, which the toy agent gives as float32."""

    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def step(self, action):
        return super().step(action / 3)


@pytest.mark.parametrize("env", [Legacy, Precise])
def test_unusual_environments_resume_exactly(tmp_path, env):
    check_exact(tmp_path, [(step, signal.SIGTERM) for step in (2, 13, 14)], toy(), env)


def test_nothing_is_pickled(tmp_path, monkeypatch):
    for module, names in ((pickle, ("dump", "dumps", "load", "loads")), (torch, ("save", "load"))):
        for name in names:
            monkeypatch.setattr(module, name, None)
    check_exact(tmp_path, [(14, signal.SIGTERM)], toy(), **RICH_REPLAY)
    assert {path.suffix for path in contents(tmp_path / "pieces")} <= {".csv", ".json", ".safetensors", ""}


def test_tensorboard_shows_each_step_once_after_a_crash(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def scalars(tag):
        return events.EventAccumulator(str(tmp_path / "tensorboard/member-1")).Reload().Scalars(tag)

    seen = []
    with stopped(14, Crash):
        train(tmp_path, tensorboard=True)
    with at_step(16, lambda: seen.extend(scalars("metrics/signal"))):
        frl.resume(tmp_path, toy(), quiet=True)
    assert [x.step for x in seen] == [6, 12], "a checkpoint flushes the events before it"
    assert [x.step for x in scalars("metrics/signal")] == [6, 12, 18, 24]
    logged = [float(x["return"]) for x in rows(tmp_path / "eval.csv")[1::2]]
    assert [x.value for x in scalars("eval/return")] == pytest.approx(logged)


def test_another_recipe_is_refused(tmp_path):
    train(
        tmp_path, frl.Recipe("td3", {"hidden": [4], "critic_loss": "huber"}), steps=6, warmup=4, batch_size=2
    )
    frl.resume(tmp_path, frl.Recipe("td3", {"critic_loss": "huber", "hidden": (4,)}), quiet=True)
    with pytest.raises(frl.InputError, match="another recipe"):
        frl.resume(tmp_path, frl.Recipe("td3", {"hidden": [4]}), steps=8, quiet=True)
