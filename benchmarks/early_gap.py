"""TD3 on HalfCheetah to 40k steps, unchanged or changed towards SBX or its authors' program."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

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


def _lowest_critic(q: Any, sample: Any, state: Any, batch: Any, key: torch.Tensor) -> torch.Tensor:
    return -q(sample.action).amin(0)


class Change(NamedTuple):
    arguments: dict[str, Any]
    first_update: int = _RANDOM_STEPS
    tau: float = 0.005


CHANGES = {
    "unchanged": Change({}),
    "flax-init": Change(_flax_networks(17, 6)),
    "early-updates": Change({"exploration": frl.exploration.Exploration(_random_at_first)}, _EPISODE),
    # SBX moves its targets after every update, and not after every second.
    "sbx-rules": Change({"actor_objective": _lowest_critic}, tau=0.01),
}


def run(name: str) -> None:
    (arguments, warmup, tau), env = CHANGES[name], gym.make(_TASK)
    agent = frl.agents.td3(env.observation_space, env.action_space, hidden=_HIDDEN, **arguments)
    options = {"seeds": SEEDS, "first_seed": SEEDS, "batch_size": 100, "checkpoint_every": 0}
    settings = {"lr": 1e-3, "tau": tau}
    with tempfile.TemporaryDirectory() as out:
        result = frl.train(agent, _TASK, steps=40_000, warmup=warmup, settings=settings, out=out, **options)
        keep(f"td3-HalfCheetah-{name}", [x for x in Path(out).glob("*.csv") if x.name != "metrics.csv"])
    print(f"{name}: {result.returns.mean():.0f} ± {result.returns.std():.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CHANGES)
    for change in parser.parse_args().names:
        run(change)
