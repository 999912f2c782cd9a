"""Plays a population's greedy episodes, in a pure environment or in any other."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.agent import Agent
from functional_rl.envs import Environments, pure
from functional_rl.envs.host import evaluation
from functional_rl.envs.host.evaluation import Played
from functional_rl.envs.host.mask_guard import refuse_stuck
from functional_rl.envs.host.scored import Scored
from functional_rl.envs.outside import DiscreteParts
from functional_rl.envs.pure import worlds
from functional_rl.run.plan import Plan
from functional_rl.transforms.in_place import InPlace, overwrite, own_copy
from functional_rl.tree import Tree

# Fixed, so that a member plays the same evaluation episodes in a population of any size.
SLOTS = 10
# How often to ask whether all episodes have ended.
_STEPS_PER_CALL = 50
# Is told now and then how many steps have been taken, and how many episodes are finished.
Report = Callable[[int, int], None]


class Player(Protocol):
    @property
    def envs(self) -> Environments | None: ...

    def compile(self, state: Tree) -> None:
        """From now on it plays with whatever these buffers hold."""

    def play(self, report: Report) -> Played: ...


def player(
    plan: Plan, many: Agent, stack: contextlib.ExitStack, seeds: Sequence[int], episodes: int
) -> Player:
    """Each member plays the episodes of its seed, the same ones every time."""
    assert plan.eval_env
    clashes = [name for name in plan.agent.signals if name in plan.options.info_keys]
    if clashes:
        raise InputError(
            f"{clashes[0]!r} is a signal, whose sum over each episode is logged; leave it out of info_keys"
        )
    if isinstance(plan.eval_env, pure.Env):
        return _PurePlayer(plan, many, plan.eval_env, seeds, episodes)
    slots, keys = min(episodes, SLOTS), plan.options.info_keys
    scored = Scored(plan.eval_env, keeps_aids=plan.options.score_wrapped)
    envs = Environments(
        scored.source, seeds, num_envs=slots, evaluation=True, info_keys=keys, signals=plan.agent.signals
    )
    return _HostPlayer(plan, many, stack.enter_context(envs), scored, episodes)


class _HostPlayer:
    def __init__(self, plan: Plan, many: Agent, envs: Environments, scored: Scored, episodes: int) -> None:
        self._identity, self._many, self.envs, self._episodes = plan.compile_cache_key, many, envs, episodes
        self._cap = plan.options.eval_max_steps
        self._unwrapped = scored.unwrapped_rewards if scored.may_change_rewards else None

    def compile(self, state: Tree) -> None:
        self._link, self._view = evaluation.view_of(self.envs, state, self._many.init_memory)
        act = evaluation.greedy(self._many.act, self.envs)
        self._routines = InPlace({"act": (act, self._view)}, {"act": self._identity})

    def play(self, report: Report) -> Played:
        self._routines.refresh()
        choose = self._routines.sequence((("act", 1),))
        return evaluation.play(
            choose, self._view, self._link, self.envs, self._episodes, self._cap, report, self._unwrapped
        )


def _played(
    many: Agent, env: pure.Env, parts: DiscreteParts, both: tuple[worlds.Trial, Tensor]
) -> tuple[worlds.Trial, Tensor]:
    trial, outside = both
    return _stepped(many, env, trial), parts.noted(outside, trial.world.episodes.obs, trial.playing)


class _PurePlayer:
    envs: Environments | None = None

    def __init__(self, plan: Plan, many: Agent, env: pure.Env, seeds: Sequence[int], episodes: int) -> None:
        self._identity, self._many, self._env, self._episodes = (
            plan.compile_cache_key_with(env),
            many,
            env,
            episodes,
        )
        self._keys = torch.stack([random.key(seed, plan.options.device) for seed in seeds])
        # An environment of its own has its own constants.
        rows = [member.settings if env is plan.env else {} for member in plan.members]
        self._parts, self._numbers = DiscreteParts(env.observation_space), [x.number for x in plan.members]
        self._settings = worlds.constants(env, rows, self._keys.device)
        given = worlds.signals_of(env, self._keys.device) if plan.agent.signals else ()
        self._signals = [name for name in plan.agent.signals if name in given]

    def _begun(self, state: Tree, first: int) -> worlds.Trial:
        numbers = torch.arange(first, first + SLOTS, device=self._keys.device)
        return worlds.trial(self._many, self._env, state, self._keys, self._settings, numbers, self._signals)

    def compile(self, state: Tree) -> None:
        self._trial = own_copy(self._begun(state, 0)._replace(state=()))._replace(state=state)
        self._outside = self._parts.nothing_found(len(self._keys), self._keys.device)
        step = functools.partial(_played, self._many, self._env, self._parts)
        self._routines = InPlace({"play": (step, (self._trial, self._outside))}, {"play": self._identity})

    def play(self, report: Report) -> Played:
        self._routines.refresh()
        trial, steps, found = self._trial, self._routines.sequence((("play", _STEPS_PER_CALL),)), []
        for first in range(0, self._episodes, SLOTS):
            overwrite(trial, self._begun(trial.state, first))
            trial.playing[:, self._episodes - first :] = False
            while trial.playing.any():
                steps()
                self._parts.refuse(self._outside, self._numbers)
                refuse_stuck(trial.stuck.numpy(force=True))
                report(int(trial.steps[0]), first * len(self._keys))
            totals = [trial.returns, *(trial.signals[name] for name in self._signals)]
            found.append(torch.stack(totals).numpy(force=True))
        returns, *sums = np.concatenate(found, 2)[..., : self._episodes]
        diverged = evaluation.has_nan_weights(trial.state, tree.leading_size(trial.state, "the state"))
        evaluation.blame(~np.isfinite(returns).all(1) & ~diverged, "a reward or an observation")
        returns[diverged[:, None] | ~np.isfinite(returns)] = np.nan
        return Played(
            returns,
            {name: evaluation.member_means(x, returns) for name, x in zip(self._signals, sums, strict=True)},
        )


def _stepped(many: Agent, env: pure.Env, before: worlds.Trial) -> worlds.Trial:
    """A choice that was made from NaN looks like any other, so its episode gets no return."""
    after = worlds.played(many, env, before)
    if isinstance(env.action_space, Box):
        return after
    returns = after.returns
    for leaf in tree.leaves(before.world.episodes.obs):
        if leaf.is_floating_point():
            is_spoiled = before.playing & ~leaf.reshape(*returns.shape, -1).isfinite().all(2)
            returns = torch.where(is_spoiled, torch.nan, returns)
    return after._replace(returns=returns)
