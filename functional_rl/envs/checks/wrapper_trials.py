"""Finds out what a wrapper does, by stepping it over made-up observations. The simulator takes no step."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorObservationWrapper

from functional_rl import tree
from functional_rl.envs.checks.checking import watching_global_generators
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.layers import Overrides, chain_of, has_own, inner_of, spaces_in
from functional_rl.envs.host.teams import has_players
from functional_rl.tree import Tree

_DECLARED = (
    gym.ObservationWrapper,
    gym.ActionWrapper,
    VectorObservationWrapper,
    VectorActionWrapper,
    gym.wrappers.FrameStackObservation,
    gym.wrappers.MaxAndSkipObservation,
    gym.wrappers.AtariPreprocessing,
    *([gym.wrappers.RepeatAction] if hasattr(gym.wrappers, "RepeatAction") else []),
)
_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
_TRANSFORMS = (gym.wrappers.TransformObservation, gym.wrappers.vector.TransformObservation)
_LONG_EPISODE, _SHORT_EPISODE, _CYCLE = 1000, 32, 8
# A wrapper is taken to be waiting for something that made-up steps never bring.
_MOST_INNER_STEPS = 1000
# An observation of more numbers is a picture, whose wrappers are slow.
_SMALL = 1000


def stands_between(layer: Any) -> bool:
    """Whether the wrapper changes what a policy sees, or what becomes of its actions."""
    if inner_of(layer) is None:
        return False
    if isinstance(layer, _DECLARED) or spaces_in(layer) != spaces_in(layer.env):
        return True
    if not has_own(layer, "step") and not has_own(layer, "reset"):
        return False
    stand_in = _StandIn(layer)
    # It may need more of a real step than is made up here, and is then judged by the steps so far.
    with contextlib.suppress(Exception), stand_in.in_place():
        stand_in.play(_CYCLE)
        if not stand_in.was_changed:
            stand_in.play(_LONG_EPISODE if stand_in.is_small else _SHORT_EPISODE)
    return stand_in.was_changed or not stand_in.steps


def keeps_statistics(layer: object) -> bool:
    """Whether the wrapper shows an observation differently after episodes with other observations."""
    methods = ("step", "observation", "observations")
    if inner_of(layer) is None:
        return False
    if not any(has_own(layer, x) for x in methods) and type(layer) not in _TRANSFORMS:
        return isinstance(layer, _NORMALIZERS) and bool(layer.update_running_mean)
    stand_in = _StandIn(layer)

    def shown_after(scale: float) -> list[Array]:
        # Each play starts from the wrapper's own attributes, since it may learn only in its first steps.
        with stand_in.in_place():
            stand_in.play(_LONG_EPISODE // 2 if stand_in.is_small else _SHORT_EPISODE, scale, ends=True)
            return stand_in.play(_SHORT_EPISODE)

    # Whatever stops it here is for the run to find, in real steps.
    with contextlib.suppress(Exception):
        with stand_in.in_place():
            stand_in.play(_CYCLE)
        if not stand_in.was_changed:
            return False
        first, again, after_large = shown_after(1), shown_after(1), shown_after(100)
        # Noise and schedules also differ after equal episodes, which statistics hardly do.
        has_moved = _gap(again, after_large) > 4 * _gap(first, again) + 1e-6
        # A wrapper that merely switched at some step does not move again.
        return has_moved and _gap(after_large, shown_after(-10_000)) > 1e-6
    return False


def _gap(one: list[Array], other: list[Array]) -> float:
    """The usual distance between what two episodes showed in their last steps."""
    return float(np.median([np.abs(a - b).max() for a, b in zip(one, other, strict=True)]))


def _numbers(obs: Tree) -> Any:
    return np.nan_to_num(np.concatenate([np.ravel(x).astype(float) for x in tree.leaves(obs)]))


def _are_equal(one: Tree, other: Tree) -> bool:
    return all(map(np.array_equal, tree.leaves(one), tree.leaves(other)))


class _StandIn:
    """Takes the place of what a wrapper wraps. `was_changed` once anything did not pass straight through."""

    def __init__(self, layer: Any) -> None:
        self._layer, self.was_changed, self.steps = layer, False, 0
        self._time, self._scale, self._is_last = 0, 1.0, False
        self._first: Tree = None
        self._received: list[Tree] = []
        self._space = copy.deepcopy(spaces_in(layer)[1] if has_players(layer) else layer.action_space)
        self._space.seed(0)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The wrappers get their attributes back, since some forbid a reset in mid-episode."""
        inner, overrides = self._layer.env, Overrides()
        attributes = [(vars(x), dict(vars(x))) for x in chain_of(self._layer)[:-1]]
        try:
            with watching_global_generators(), np.errstate(all="ignore"):
                if self._first is None:
                    self._first, self._info = inner.reset(seed=0)
                self.is_small = sum(np.size(x) for x in tree.leaves(self._first)) <= _SMALL
                overrides.set(inner, "reset", self.reset)
                overrides.set(inner, "step", self.step)
                yield
        finally:
            overrides.undo()
            for now, before in attributes:
                now.clear()
                now.update(before)

    def play(self, steps: int, scale: float = 1.0, *, ends: bool = False) -> list[Tree]:
        """Return what the wrapper showed in the last steps, each as one row of numbers."""
        self._scale, shown = scale, []
        self._received.clear()
        self._layer.reset(seed=0)
        self.was_changed |= bool(self._received)
        actions = [self._for_each_player(self._space.sample) for _ in range(_CYCLE)]
        for step in range(steps):
            sent = actions[step % len(actions)]
            action = copy.deepcopy(sent)
            self._received.clear()
            self._is_last = ends and step == steps - 1
            obs, _, terminated, truncated, _ = self._layer.step(action)
            self.steps += 1
            if step >= steps - _CYCLE:
                shown.append(_numbers(obs))
            self.was_changed = self.was_changed or not self._passed_through(action, sent, obs)
            if any(map(np.any, tree.leaves((terminated, truncated)))) and not isinstance(
                self._layer, VectorEnv
            ):
                self._layer.reset(seed=0)
        return shown

    def _passed_through(self, action: Tree, sent: Tree, obs: Tree) -> bool:
        # A new object counts as a change, since a clip leaves most values as they are.
        if len(self._received) != 1 or self._received[0] is not action or obs is not self._shown:
            return False
        return _are_equal(action, sent) and _are_equal(obs, self._observation())

    def reset(self, *args: object, **kwargs: object) -> tuple[Tree, dict[str, object]]:
        self._time = 0
        return self._observation(), copy.copy(self._info)

    def step(self, action: Tree) -> tuple[Tree, ...]:
        self._received.append(action)
        if len(self._received) > _MOST_INNER_STEPS:
            raise TimeoutError
        self._time += 1
        self._shown = self._observation()
        shape = (self._layer.num_envs,) if isinstance(self._layer, VectorEnv) else ()
        reward = self._for_each_player(lambda: np.zeros(shape)[()])
        terminated = self._for_each_player(lambda: np.zeros(shape, bool)[()])
        truncated = self._for_each_player(lambda: np.full(shape, self._is_last)[()])
        return self._shown, reward, terminated, truncated, _ZeroByDefault(self._info)

    def _for_each_player(self, value: Callable[[], Tree]) -> Tree:
        return {name: value() for name in self._first} if has_players(self._layer) else value()

    def _observation(self) -> Tree:
        phase = self._time % _CYCLE

        def varied(first: object) -> object:
            x = np.asarray(first)
            if x.dtype.kind == "f":
                return ((x + 0.1 * phase + (self._scale != 1)) * self._scale).astype(x.dtype)
            if x.dtype == np.uint8 and self._scale != 1:
                return np.full_like(x, 255 * (self._scale > 0))
            return copy.copy(first)

        return tree.map(varied, self._first)


class _ZeroByDefault(dict[str, object]):
    """The `info` of a reset lacks entries that a wrapper may read after a step."""

    def __missing__(self, key: str) -> float:
        return 0.0
