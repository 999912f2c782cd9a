"""Stable-Baselines3 and SBX, through their own `train`, which samples their own replay."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.logger import Logger

from benchmarks.harness import ACTIONS, OBSERVATIONS, Case, Stepper


class _Spaces(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (OBSERVATIONS,))
    action_space = gym.spaces.Box(-1, 1, (ACTIONS,))


def _model(kind: Any, case: Case, **policy: Any) -> Any:
    policy |= {"net_arch": [case.width, case.width], "n_critics": case.critics}
    name = "SimbaPolicy" if case.algorithm == "simba" else "MlpPolicy"
    model = kind(name, _Spaces(), buffer_size=case.rows, policy_delay=case.delay, policy_kwargs=policy)
    model.set_logger(Logger(None, []))
    replay, generator = model.replay_buffer, np.random.default_rng(0)
    for column in (replay.observations, replay.next_observations, replay.rewards):
        column[:] = generator.normal(size=column.shape)
    replay.actions[:] = generator.uniform(-1, 1, replay.actions.shape)
    replay.full = True
    return model


def sb3(case: Case, threads: int) -> Stepper:
    import stable_baselines3

    torch.set_num_threads(threads)
    model = _model(stable_baselines3.TD3, case)
    return Stepper(lambda: model.train(10, case.batch), 10)


def sbx(case: Case, updates: int) -> Stepper:
    """`updates` is its `gradient_steps`, which it runs as one compiled loop."""
    import jax
    import sbx

    kind = {"td3": sbx.TD3, "tqc": sbx.TQC}.get(case.algorithm, sbx.SAC)
    model = _model(
        kind, case, **({"dropout_rate": 0.01, "layer_norm": True} if case.algorithm == "droq" else {})
    )

    def step() -> None:
        model.train(updates, case.batch)
        jax.block_until_ready(model.policy.actor_state)

    return Stepper(step, updates)
