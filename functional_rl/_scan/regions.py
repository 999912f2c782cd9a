"""Reads the marks in a trace back as nested loops."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from functional_rl._scan import marks


class Carry(NamedTuple):
    """One tensor of a loop's carry: before the loop, at the start and the end of its body, and after it."""

    first: fx.Node
    inner: fx.Node
    next: fx.Node
    last: fx.Node


class Rows(NamedTuple):
    """A stack outside a loop, and its row inside."""

    stack: fx.Node
    row: fx.Node


@dataclass(eq=False)
class Loop:
    """`steps` run on each of `length` rows of `xs`, and fill those of `ys`.

    The rows of a loop `by_member` keep their leading axis, and do not depend on one another.
    """

    steps: "Steps"
    carries: list[Carry]
    xs: list[Rows]
    ys: list[Rows]
    length: int
    by_member: bool
    marks: tuple[fx.Node, fx.Node]

    @property
    def operands(self) -> list[fx.Node]:
        """What the loop is given."""
        return [x.first for x in self.carries] + [x.stack for x in self.xs]

    @property
    def arguments(self) -> list[fx.Node]:
        """What its body is given."""
        return [x.inner for x in self.carries] + [x.row for x in self.xs]

    @property
    def returned(self) -> list[fx.Node]:
        """What its body gives."""
        return [x.next for x in self.carries] + [y.row for y in self.ys]

    @property
    def results(self) -> list[fx.Node]:
        """What the loop gives."""
        return [x.last for x in self.carries] + [y.stack for y in self.ys]

    def reread(self) -> "Loop":
        """The same steps, with the arguments that the marks have now."""
        return _loop(*self.marks, self.steps)


Steps = list[fx.Node | Loop]


def cut(nodes: Iterable[fx.Node]) -> Steps:
    """List the operations, with each marked stretch as one `Loop`."""
    blocks: list[Steps] = [[]]
    opened: list[fx.Node] = []
    for node in nodes:
        if node.target is marks.enter:
            opened.append(node)
            blocks.append([])
        elif node.target is marks.leave:
            loop = _loop(opened.pop(), node, blocks.pop())
            blocks[-1].append(loop)
        elif node.op in ("call_function", "get_attr") and not is_result_of_mark(node):
            blocks[-1].append(node)
    return blocks[0]


def is_result_of_mark(node: fx.Node) -> bool:
    return any(x.target in (marks.enter, marks.leave) for x in node.all_input_nodes)


def _loop(enter: Any, leave: Any, steps: Steps) -> Loop:
    (firsts, stacks, by_member), (nexts, ys, length, _) = enter.args, leave.args
    inner, outer = ({user.args[1]: user for user in mark.users} for mark in (enter, leave))
    carries = [Carry(firsts[i], inner[i], x, outer[i]) for i, x in enumerate(nexts)]
    read = [Rows(x, inner[i]) for i, x in enumerate(stacks, len(firsts))]
    written = [Rows(outer[i], y) for i, y in enumerate(ys, len(nexts))]
    return Loop(steps, carries, read, written, length, by_member, (enter, leave))


def loops_in(steps: Steps) -> Iterator[Loop]:
    """Every loop, each before those inside it."""
    for step in steps:
        if isinstance(step, Loop):
            yield step
            yield from loops_in(step.steps)
