"""What ordinary environments, vector environments and games of several players have in common."""

from typing import Protocol

from functional_rl.tree import Tree


class Steppable(Protocol):
    """Each result is a tree: one value, a column of them, or a dict by player."""

    def reset(self, *, seed: int | None = None) -> tuple[Tree, Tree]: ...

    def step(self, action: Tree, /) -> tuple[Tree, ...]: ...

    def close(self) -> None: ...


class Wrapping(Steppable, Protocol):
    """A wrapper of any of those kinds."""

    @property
    def env(self) -> Steppable: ...
