"""A recipe that is another recipe with other defaults."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from functional_rl.types import Agent

P = ParamSpec("P")


def variant(recipe: Callable[P, Agent], name: str, doc: str, **defaults: Any) -> Callable[P, Agent]:
    """Name and document `recipe` with `defaults`. Its signature shows them, and callers may override them."""
    changed = functools.partial(recipe, **defaults)
    changed.__name__, changed.__doc__ = name, doc  # type: ignore[attr-defined]
    return changed
