"""`Evaluator`: plays a run's evaluation episodes, and keeps each member's best state."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from functional_rl import checkpoint, tree
from functional_rl.core.agent import Agent
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.evaluation import Played
from functional_rl.run.plan import Plan
from functional_rl.run.players import Player, Report, player
from functional_rl.run.store import folder
from functional_rl.transforms.in_place import overwrite
from functional_rl.tree import Tree


class Evaluator:
    """`best` is None, or a tree with each member's best `state`, its `return` and its `step`."""

    def __init__(self, plan: Plan, many: Agent, out: Path, stack: contextlib.ExitStack) -> None:
        self.playing: Player | None = None
        self._path, options, seeds = out / folder.BEST, plan.options, [member.seed for member in plan.members]
        self.best: Tree = None
        opened = functools.partial(player, plan, many, stack)
        own = [0] * len(seeds) if options.common_episodes else seeds
        self._players: dict[str, Player] = {"usual": opened(own, options.eval_episodes)}
        if options.final_episodes:
            self._players["final"] = opened(own, options.final_episodes)
        if options.pbt_every:
            # The same episodes for all, and none that eval.csv reports: selection would flatter those.
            self._players["ranking"] = opened([max(seeds) + 1] * len(seeds), options.eval_episodes)

    def compile(self, state: Tree) -> None:
        """Each evaluation overwrites these buffers with the state that it is given."""
        self._state = state
        for each in self._players.values():
            each.compile(state)

    def test(self, state: Tree, report: Report, *, last: bool) -> Played:
        return self._play("final" if last and "final" in self._players else "usual", state, report)

    def rank(self, state: Tree, report: Report) -> Array:
        return self._play("ranking", state, report).returns

    def _play(self, name: str, state: Tree, report: Report) -> Played:
        overwrite(self._state, state)
        self.playing = self._players[name]
        played, self.playing = self.playing.play(report), None
        return played

    def keep_best(self, step: int, state: Tree, returns: Array) -> None:
        """Of two equal returns the later counts, since it has had more training."""
        new = best_record(state, np.where(np.isnan(returns), -np.inf, returns), step)
        old = self.best or new
        better = (new["return"] >= old["return"]) & (new["return"] > -np.inf)

        def chosen(new: Tensor, old: Tensor) -> Tensor:
            return torch.where(better.to(new.device).view(-1, *[1] * (new.ndim - 1)), new, old)

        self.set_best(tree.map(chosen, new, old))

    def set_best(self, best: Tree) -> None:
        self.best = best
        checkpoint.save(self._path, best)


def best_record(state: Tree, returns: Array | None = None, step: int = 0) -> dict[str, Tree]:
    """What best.safetensors holds."""
    members = tree.leading_size(state, "the state")
    values = torch.from_numpy(np.zeros(members) if returns is None else returns)
    return {"state": state, "return": values, "step": torch.full((members,), step)}
