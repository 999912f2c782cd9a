"""Hypothesis strategies. They favour the sizes that hide axis mistakes: all equal, and 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import Tensor

from functional_rl import random
from functional_rl._base.errors import check_count
from functional_rl.core.agent import Agent
from functional_rl.core.batches import Rollout, Transition
from functional_rl.samples import sample_batch
from functional_rl.tree import Tree

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "functional_rl.testing.strategies needs Hypothesis: pip install hypothesis", name=error.name
    ) from error

__all__ = ["action_spaces", "batches", "keys", "member_counts", "observation_spaces", "sizes", "tensors"]


def keys() -> st.SearchStrategy[Tensor]:
    """Keys, on the CPU."""
    return st.integers(0, 2**64 - 1).map(random.key)


def member_counts(max_size: int = 5) -> st.SearchStrategy[int]:
    """Sizes of an ensemble or population, from 1. Use `sizes` to draw one together with other axes.

    Args:
        max_size: The most members.
    """
    check_count("max_size", max_size)
    return st.integers(1, max_size)


def sizes(count: int, max_size: int = 5) -> st.SearchStrategy[tuple[int, ...]]:
    """Tuples of axis sizes, such as (members, rows): all 1, all equal, all different or any.

    Args:
        count: The number of axes.
        max_size: The largest size of an axis. The smallest is 1.
    """
    check_count("count", count)
    size = member_counts(max_size)
    equal, mixed = size.map(lambda n: (n,) * count), st.tuples(*[size] * count)
    distinct = st.permutations(range(1, max_size + 1)).map(lambda order: tuple(order[:count]))
    return st.one_of(equal, mixed, *([distinct] if count <= max_size else []))


def tensors(shape: Sequence[int], low: float = -10.0, high: float = 10.0) -> st.SearchStrategy[Tensor]:
    """Finite float32 tensors of one shape, with zeros, ties and the bounds among their elements.

    Args:
        shape: The shape of every tensor.
        low: The least value of an element.
        high: The greatest value of an element.
    """
    count = int(np.prod(shape))
    elements = st.floats(float(np.float32(low)), float(np.float32(high)), width=32, allow_subnormal=False)
    rows = st.lists(elements, min_size=count, max_size=count)
    return rows.map(lambda values: torch.tensor(values, dtype=torch.float32).reshape(tuple(shape)))


def action_spaces(*, discrete: bool = False, max_size: int = 3) -> st.SearchStrategy[Space[object]]:
    """Bounded float32 and float64 Boxes with uneven bounds, or Discretes that start anywhere.

    Args:
        discrete: Draw Discretes in place of Boxes.
        max_size: The most choices of a Discrete, or the largest size of each of a Box's up to two axes.
    """
    if discrete:
        return st.builds(Discrete, member_counts(max_size), start=st.integers(-2, 2))
    bounds = st.sampled_from([(-1.0, 1.0), (-0.4, 0.4), (0.0, 10.0), (-3.0, 5.0), (-7.0, -2.0)])
    return _boxes(bounds, max_size)


def observation_spaces(*, max_size: int = 3) -> st.SearchStrategy[Space[object]]:
    """Boxes, bounded or not, of floats or bytes; Discretes; and nested Dicts and Tuples of them.

    Args:
        max_size: The most choices of a Discrete, or the largest size of each of a Box's up to two axes.
    """
    bounds = st.sampled_from([(-np.inf, np.inf), (-1.0, 1.0), (0.0, np.inf), (-3.0, 5.0)])
    pixels = _shapes(max_size).map(lambda shape: Box(0, 255, shape, np.uint8))
    leaves = st.one_of(_boxes(bounds, max_size), action_spaces(discrete=True, max_size=max_size), pixels)

    def nest(parts: st.SearchStrategy[Space[object]]) -> st.SearchStrategy[Space[object]]:
        named = st.dictionaries(st.sampled_from("zab"), parts, min_size=1, max_size=2)
        return st.one_of(named.map(Dict), st.lists(parts, min_size=1, max_size=2).map(Tuple))

    return st.recursive(leaves, nest, max_leaves=3)


def batches(
    agent: Agent, state: Tree, observation_space: Space[object], *, max_size: int = 5
) -> st.SearchStrategy[Transition | Rollout]:
    """Batches from `sample_batch`, with one row, or as many rows as updates or steps, among them.

    Args:
        agent: An agent of one member, not a population.
        state: A state of that agent, from which it explores.
        observation_space: The Gymnasium space of one observation.
        max_size: The most rows, and the most steps of a rollout. A minibatch may also have
            `agent.updates_per_call` rows.
    """

    def batch(key: Tensor, shape: tuple[int, ...]) -> Transition | Rollout:
        return sample_batch(agent, state, observation_space, key, steps=shape[0], size=shape[1])

    square = st.just((agent.updates_per_call,) * 2) if agent.learns_from != "rollouts" else st.nothing()
    return st.builds(batch, keys(), sizes(2, max_size) | square)


def _shapes(max_size: int) -> st.SearchStrategy[tuple[int, ...]]:
    return st.one_of(sizes(1, max_size), sizes(2, max_size), st.just(()))


def _boxes(bounds: st.SearchStrategy[tuple[float, float]], max_size: int) -> st.SearchStrategy[Space[object]]:
    def of_shape(shape: tuple[int, ...]) -> st.SearchStrategy[Space[object]]:
        def box(pairs: list[tuple[float, float]], dtype: Any) -> Space[object]:
            low, high = (np.array(column, dtype).reshape(shape) for column in zip(*pairs, strict=True))
            return Box(low, high, shape, dtype)

        count = int(np.prod(shape))
        pairs = st.lists(bounds, min_size=count, max_size=count)
        return st.builds(box, pairs, st.sampled_from([np.float32, np.float64]))

    return _shapes(max_size).flatmap(of_shape)
