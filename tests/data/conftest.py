import numpy as np
import pytest
import torch

import functional_rl as frl


@pytest.fixture
def fill():
    """Fills a replay with random episodes. Returns it and `history[member][env]`, a list of steps.

    A step's observation is (member, environment, its index in that list).
    """

    def fill(kind=frl.data.Replay, *, capacity=23, steps=40, members=2, envs=3, **options):
        rng = np.random.default_rng(0)
        history = [[[] for _ in range(envs)] for _ in range(members)]
        replay, valid = None, np.ones((members, envs), bool)
        for _ in range(steps):
            obs = torch.tensor(
                [[[m, e, len(own)] for e, own in enumerate(row)] for m, row in enumerate(history)]
            ).double()
            terminated, truncated = torch.from_numpy((rng.random((2, members, envs)) < 0.12) & valid)
            reward = torch.from_numpy(rng.integers(1, 9, (members, envs))).double()
            next_obs = obs + torch.tensor([0, 0, 1])
            step = frl.Transition(obs, reward[..., None] / 8, reward, terminated, next_obs, truncated)
            replay = replay or kind(step, capacity, **options)
            replay.add(step, valid)
            for m, e in zip(*valid.nonzero(), strict=True):
                history[m][e].append(frl.tree.take(frl.tree.take(step, m), e))
            # A filler step follows each episode.
            valid = ~(terminated | truncated).numpy()
        return replay, history

    return fill


@pytest.fixture
def columns():
    """Episodes of 5, 3 and 4 steps in the D4RL layout: timed out, terminated, timed out."""
    row = np.arange(12)
    observations = np.stack([np.repeat([0, 1, 2], [5, 3, 4]), row], 1).astype(np.float32)
    return {
        "observations": observations,
        "actions": np.linspace(-1, 1, 12, dtype=np.float32)[:, None],
        "rewards": row.astype(np.float32),
        "next_observations": observations + np.float32([0, 1]),
        "terminals": row == 7,
        "timeouts": np.isin(row, [4, 11]),
    }
