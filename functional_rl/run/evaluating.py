"""`Evaluator`: plays a run's evaluation episodes, and keeps each member's best state."""

import contextlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from functional_rl import checkpoint, tree
from functional_rl.envs import Environments
from functional_rl.envs.evaluation import Played, play
from functional_rl.envs.groups import Array
from functional_rl.run.plan import Plan
from functional_rl.run.store import folder
from functional_rl.transforms.jit import jit_detached
from functional_rl.tree import Tree
from functional_rl.types import Agent

# Fixed, so that a member plays the same evaluation episodes in a population of any size.
SLOTS = 10


class Evaluator:
    """`best` is None, or a tree with each member's best `state`, its `return` and its `step`."""

    def __init__(self, plan: Plan, many: Agent, out: Path, stack: contextlib.ExitStack) -> None:
        self._options, self._path, self._act = plan.options, out / folder.BEST, jit_detached(many.act)
        self.best: Tree = None
        options, seeds = plan.options, [member.seed for member in plan.members]

        def opened(seeds: list[int], episodes: int) -> Environments:
            assert plan.eval_env
            count = min(episodes, SLOTS)
            envs = Environments(
                plan.eval_env, seeds, num_envs=count, evaluation=True, info_keys=options.info_keys
            )
            return stack.enter_context(envs)

        own = [0] * len(seeds) if options.common_episodes else seeds
        self._envs = self._final_envs = opened(own, options.eval_episodes)
        if options.final_episodes:
            self._final_envs = opened(own, options.final_episodes)
        if options.pbt_every:
            # The same episodes for all, and none that eval.csv reports: selection would flatter those.
            self._ranking_envs = opened([max(seeds) + 1] * len(seeds), options.eval_episodes)

    def test(self, state: Tree, *, last: bool) -> Played:
        episodes = (last and self._options.final_episodes) or self._options.eval_episodes
        return play(self._act, state, self._final_envs if last else self._envs, episodes)

    def rank(self, state: Tree) -> Array:
        return play(self._act, state, self._ranking_envs, self._options.eval_episodes).returns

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
