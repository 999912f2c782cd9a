import dataclasses
import threading

import pytest
import torch

from functional_rl.testing import assert_trees_close
from tests.run.toys import Walk, toy, train


def test_a_block_acts_with_the_state_from_before_the_last_blocks_updates(tmp_path):
    seen = {}

    class Watched(Walk):
        def step(self, action):
            seen.setdefault(self, []).append(round(100 * float(action[0])))
            return super().step(action)

    def explore(state, carry, obs, key):
        return (state.step / 100).expand(len(obs), 1), {"noise": carry}, carry

    agent = dataclasses.replace(toy(), explore=explore)
    result = train(tmp_path, agent, Watched, steps=12, seeds=1, warmup=0, overlap=3, eval_every=100)
    assert max(seen.values(), key=len) == [0, 0, 0, 0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert result.state.step.tolist() == [9]


def test_the_thread_changes_no_number(tmp_path):
    threads = set()

    class Watched(Walk):
        def step(self, action):
            threads.add(threading.current_thread())
            return super().step(action)

    in_turns = train(tmp_path / "turns", env=Watched, overlap=3)
    assert len(threads) == 1
    together = train(tmp_path / "together", env=Watched, overlap=3, jit=True)
    assert len(threads) > 1
    assert_trees_close(together.state, in_turns.state)
    assert not torch.equal(in_turns.state.step, train(tmp_path / "plain").state.step)


def test_a_run_too_short_to_learn_from_a_block_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no update will be made"):
        result = train(tmp_path, toy(), steps=30, seeds=1, warmup=4, overlap=16)
    assert result.state.step.tolist() == [0]
