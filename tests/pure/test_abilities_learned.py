"""The runs of docs/results.md in which an ability decides a task. Each has four seeds here."""

import pytest

from benchmarks.learning import final_returns

SEA = (
    "--env frl/DeepSea-v0 --env-kwargs size=14 --steps 14000 --hidden 20 --batch-size 32 --replay-size 14000"
)
CHAIN = (
    "--env frl/MemoryChain-v0 --env-kwargs length=10 --steps 40000 --hidden 16 --num-envs 16 "
    "--rollout-steps 32 --lr 3e-3"
)
pytestmark = pytest.mark.slow


def test_bootstrapped_dqn_finds_the_treasure_where_dqn_does_not(tmp_path):
    deep = final_returns(f"bootstrapped-dqn {SEA} --num-critics 10", tmp_path / "deep")
    assert sum(x == pytest.approx(0.99) for x in deep) >= 3
    assert max(final_returns(f"dqn {SEA} --lr 1e-3 --utd 1 --target-period 4", tmp_path / "plain")) <= 0


def test_recurrent_ppo_remembers_the_bit_where_ppo_guesses(tmp_path):
    assert final_returns(f"recurrent-ppo {CHAIN} --memory-size 16", tmp_path / "memory").count(1) >= 3
    # The mean of 100 guesses has a deviation of 0.1.
    assert max(map(abs, final_returns(f"ppo {CHAIN}", tmp_path / "plain"))) < 0.4
