import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl.run import memory
from functional_rl.run.description import Description
from functional_rl.run.plan_building import make_plan


def estimate(algorithm="td3", arguments=None, dataset=None, **options):
    recipe = frl.Recipe(algorithm, {"hidden": [8], **(arguments or {})})
    return memory.estimate(
        make_plan(Description(recipe, "Pendulum-v1", dataset, {}, {"steps": 1000, **options}))
    )


# Two observations of 3, an action and a reward in float32, and two flags.
ROW = 8 * 4 + 2


def test_replay_counts_the_rows_that_a_run_can_fill(tmp_path):
    assert estimate().replay == 1000 * ROW
    assert estimate(replay_size=10, n_step=3).replay == 10 * (ROW + 8)
    assert estimate(replay_dir=tmp_path).replay == 0


def test_a_rollout_counts_every_environment():
    one, two = (estimate("ppo", {"batch_size": 4}, rollout_steps=8, num_envs=n) for n in (1, 2))
    assert two.rollout == 2 * one.rollout > 16 * ROW
    assert one.replay == 0


def test_a_data_set_counts_once(tmp_path):
    obs, flags = np.zeros((20, 3), np.float32), np.arange(20) % 10 == 9
    columns = {"actions": obs[:, :1], "rewards": obs[:, 0], "terminals": flags}
    np.savez(tmp_path / "set.npz", observations=obs, next_observations=obs, **columns)
    sizes = estimate("td3-bc", dataset=tmp_path / "set.npz")
    assert sizes.dataset >= 20 * (ROW - 1)
    assert sizes.total(3) - sizes.total(1) == 2 * sizes.member


def test_a_large_batch_is_extrapolated_closely(monkeypatch):
    extrapolated = estimate(batch_size=2048)
    monkeypatch.setattr(memory, "_MEASURED_ROWS", 2048)
    assert extrapolated.update == pytest.approx(estimate(batch_size=2048).update, rel=0.05)


def test_the_peak_leaves_out_inputs_views_and_what_was_freed():
    given = torch.zeros(100)

    def work():
        for _ in range(3):
            (given.view(10, 10) + 1).t() * 2

    assert memory._peak(work, given) == 800


@pytest.mark.parametrize(
    ("text", "size"), [(123, 123), ("1.5kB", 1500), ("2 GB", 2 * 10**9), ("8G", 8 << 30), ("3MiB", 3 << 20)]
)
def test_sizes(text, size):
    assert memory.parse_bytes(text) == size
