"""The members of a run: every combination of numeric settings, with every seed."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from functional_rl import random
from functional_rl.errors import InputError
from functional_rl.settings import Setting, check_names, checked_value

LARGEST_POPULATION = 100_000


class Member(NamedTuple):
    """One run of a population: its `member` column in the logs, its seed and its numeric settings."""

    number: int
    seed: int
    settings: dict[str, float]


def grid(known: Mapping[str, Setting], given: Mapping[str, Any], seeds: range) -> list[Member]:
    """List the members, with the seed varying fastest and every setting filled in."""
    check_names("setting", given, known)
    columns = {}
    for name in {**given, **known}:
        values = np.atleast_1d(given.get(name, known[name].default)).tolist()
        columns[name] = [checked_value(name, known[name], value) for value in values]
        if not values or len(set(columns[name])) < len(values):
            raise InputError(f"{name} needs one or more distinct values, got {values}")
    if (count := (seeds.stop - seeds.start) * math.prod(map(len, columns.values()))) > LARGEST_POPULATION:
        raise InputError(
            f"the seeds and settings make {count:,} members; the limit is {LARGEST_POPULATION:,}"
        )
    combinations = itertools.product(*columns.values(), seeds)
    return [
        Member(number, int(seed), dict(zip(columns, values, strict=True)))
        for number, (*values, seed) in enumerate(combinations)
    ]


def varied(members: Sequence[Member]) -> list[str]:
    """The settings that differ between members."""
    return [name for name in members[0].settings if len({m.settings[name] for m in members}) > 1]


def root_keys(members: Sequence[Member], device: str) -> Tensor:
    """One key per member, [P, 2], which depends on its seed alone."""
    return torch.stack([random.key(member.seed, device) for member in members])
