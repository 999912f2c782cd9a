"""Whole runs on a GPU."""

import signal

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl._base import memory, transfers
from functional_rl.training.driver import Driver
from tests.run.toys import WALK, results, stopped

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SHORT = {"steps": 48, "seeds": 2, "eval_episodes": 1, "log_every": 8, "device": "cuda", "quiet": True}
REPLAY = {"warmup": 8, "batch_size": 16}


def test_td3_learns_pendulum(tmp_path):
    options = {"steps": 14_000, "seeds": 4, "warmup": 1000, "batch_size": 64, "device": "cuda", "quiet": True}
    td3 = frl.Recipe("td3", {"hidden": [64, 64]})
    assert frl.train(td3, "Pendulum-v1", out=tmp_path, settings={"lr": 1e-3}, **options).returns.mean() > -400


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("td3", REPLAY),
        ("td3", {**REPLAY, "prioritized": True, "n_step": 3, "overlap": 2}),
        ("ppo", {"rollout_steps": 16}),
    ],
)
@pytest.mark.parametrize("env", [WALK, "frl/Pendulum-v1"])
def test_a_run_resumes_exactly(tmp_path, algorithm, options, env):
    options = options if env == WALK else {name: x for name, x in options.items() if name != "overlap"}
    recipe = frl.Recipe(algorithm, {"hidden": [16]})
    frl.train(recipe, env, out=tmp_path / "whole", **SHORT, **options)
    with stopped(20, signal.SIGTERM):
        frl.train(recipe, env, out=tmp_path / "pieces", **SHORT, **options)
    frl.resume(tmp_path / "pieces", quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


def test_the_compiled_loop_never_waits_for_the_gpu(tmp_path, monkeypatch):
    advance = Driver.advance

    def watched(loop, stop):
        # Capturing a graph waits, so the later steps are the ones that count.
        torch.cuda.set_sync_debug_mode("error" if loop.step >= 44 else "default")
        try:
            advance(loop, min(stop, loop.step + 4))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Driver, "advance", watched)
    result = frl.train(
        frl.Recipe("td3", {"hidden": [16]}), "frl/Pendulum-v1", out=tmp_path, **SHORT, **REPLAY
    )
    assert result.state.step.tolist() == [40, 40]


def test_finished_runs_keep_no_memory(tmp_path):
    held = []
    for name in "abc":
        frl.train(frl.Recipe("td3", {"hidden": [16]}), WALK, out=tmp_path / name, **SHORT, **REPLAY)
        memory.free_bytes(torch.device("cuda"))
        held.append(torch.cuda.memory_allocated())
    assert held[1] == held[2]


def test_sending_arrays_and_adding_to_a_replay_never_wait_for_the_gpu():
    arrays = [np.ones((2, 1, 3), np.float32), np.ones((2, 1), np.float32), np.zeros((2, 1), bool)]
    obs, reward, flag = transfers.to_device(arrays, torch.device("cuda"))
    step = frl.Transition(obs, obs, reward, flag, obs, flag)
    replay = frl.data.Replay(step, 8, n_step=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        replay.add(step)
        replay.add(step._replace(reward=transfers.to_device([3 * arrays[1]], reward.device)[0]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert replay.gather(torch.tensor([0], device="cuda")).later_rewards.tolist() == [[3]]
