"""Gradients through updates: their time beside JAX's, and their memory."""

import sys
import tempfile
from collections.abc import Iterator

import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from benchmarks.harness import Figure, forget_peak, in_new_process, peak_bytes, timed


def meta_gradient(seeds: int = 16, updates: int = 200) -> Iterator[Figure]:
    """Sixteen seeds of examples/meta_gradient.py for 200 updates, in a new process with an empty cache."""
    own = "from examples.meta_gradient import train\n"
    own += f"print(float(train({seeds}, {updates}, True)[0][:, -1].mean()))"
    programs = {
        "ours": ["-c", own],
        "JAX": ["-m", "benchmarks.contenders.meta_gradient_jax", str(seeds), str(updates)],
    }
    seconds = {}
    for name, arguments in programs.items():
        with tempfile.TemporaryDirectory() as cache:
            seconds[name], gamma = timed([sys.executable, *arguments], TORCHINDUCTOR_CACHE_DIR=cache)
        print(f"  {name:44}{seconds[name]:8.1f} s, last gamma {float(gamma):.4f}")
    yield Figure("meta-gradient on gamma: x JAX", seconds["JAX"] / seconds["ours"], 1)


def _bytes_through(updates: int) -> int:
    """The most that the process grows by while it compiles and takes one gradient."""
    space = Box(-1, 1, (8,))
    agent = frl.agents.dqn(space, Discrete(4), hidden=(512, 512))
    first = agent.init(frl.key(0))
    batch = frl.testing.sample_batch(agent, first, space, frl.key(1))

    def score(gamma: torch.Tensor) -> torch.Tensor:
        state = first._replace(settings={**first.settings, "gamma": gamma})
        state, _ = frl.scan(
            lambda x, _: (agent.train_step(x, batch), None), state, length=updates, recompute=True
        )
        return agent.value(state, batch.obs[0], batch.action[0]).mean()

    forget_peak()
    before = peak_bytes()
    assert frl.jit(torch.func.grad(score))(torch.tensor(0.9)).isfinite()
    return peak_bytes() - before


def long_unroll() -> Iterator[Figure]:
    """The memory of a gradient through 100 and 1,000 updates of DQN at 512x512, with `recompute`."""
    short, long = (in_new_process(_bytes_through, updates) for updates in (100, 1000))
    print(f"  100 updates {short / 1e6:,.0f} MB, 1,000 updates {long / 1e6:,.0f} MB")
    yield Figure("memory through 1,000 updates / 100", long / short, 4, at_most=True)
