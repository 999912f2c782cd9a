"""TD3 on HalfCheetah to 40k steps, changed in one way at a time towards SBX or its authors' program."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

import functional_rl as frl
from benchmarks.curves import SEEDS, keep

_TASK, _HIDDEN, _RANDOM_STEPS, _EPISODE = "HalfCheetah-v5", (400, 300), 10_000, 1000


def _flax_init(key: torch.Tensor, inputs: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A normal cut at two deviations and rescaled to a variance of 1 / inputs, and a zero bias."""
    inside = math.erf(math.sqrt(2))
    cut = math.sqrt(2) * frl.random.uniform(key, (inputs, outputs), -inside, inside).erfinv()
    return cut / 0.8796 / math.sqrt(inputs), torch.zeros(outputs)


def _flax_networks(observations: int, actions: int) -> dict[str, Any]:
    inits = {"hidden_init": _flax_init, "output_init": _flax_init}
    return {
        "actor": frl.nets.mlp(observations, _HIDDEN, actions, **inits),
        "critic": frl.nets.mlp(observations + actions, _HIDDEN, 1, **inits),
    }


@frl.declare(exploration_noise=frl.Setting(0.1))
def _random_at_first(state: frl.TrainState, distribution: Any, carry: Any, key: torch.Tensor) -> Any:
    noisy = frl.exploration.gaussian().choose(state, distribution, carry, key)[0]
    uniform = frl.random.uniform(key, noisy.shape, -1, 1)
    return torch.where(state.step < _RANDOM_STEPS - _EPISODE, uniform, noisy), (), carry


# The recipe's arguments, and the step of the first update.
CHANGES = {
    "unchanged": ({}, _RANDOM_STEPS),
    "flax-init": (_flax_networks(17, 6), _RANDOM_STEPS),
    "early-updates": ({"exploration": frl.exploration.Exploration(_random_at_first)}, _EPISODE),
}


def run(name: str) -> None:
    (arguments, warmup), env = CHANGES[name], gym.make(_TASK)
    agent = frl.agents.td3(env.observation_space, env.action_space, hidden=_HIDDEN, **arguments)
    options = {"seeds": SEEDS, "first_seed": SEEDS, "batch_size": 100, "checkpoint_every": 0}
    with tempfile.TemporaryDirectory() as out:
        result = frl.train(
            agent, _TASK, steps=40_000, warmup=warmup, settings={"lr": 1e-3}, out=out, **options
        )
        keep(f"td3-HalfCheetah-{name}", [x for x in Path(out).glob("*.csv") if x.name != "metrics.csv"])
    print(name, result.returns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CHANGES)
    for change in parser.parse_args().names:
        run(change)
