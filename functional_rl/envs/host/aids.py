"""Finds and turns off the training aids: clipped or normalised rewards, and one life as an episode."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper

from functional_rl._base.errors import InputError
from functional_rl.envs.host.layers import Overrides, every_layer, has_own, inner_of, spaces_in
from functional_rl.tree import Tree

_POOL_OPTIONS = ("reward_clip", "episodic_life")
_LIFE_SWITCH = "terminal_on_life_loss"
# Marks a wrapper that the user named for the evaluation itself.
_WANTED = "_is_wanted_in_evaluation"
# These wrappers are copied from project to project, so only their names are the same.
_REWARD_AID = re.compile(
    r"((Clip(ped)?|Sign|Normali[sz]ed?)Rewards?|Rewards?(Clip(per|ping)?|Normali[sz](er?|ation)))"
    r"(Env|Wrapper|Parallel)*(V\d+)?"
)
_ONE_LIFE = re.compile(r"((Episodic|One|Single)Life|(Terminate|Terminal|Done|End)OnLifeLoss)(Env|Wrapper)*")
_CLIPPING_WORDS = {"clip", "clamp", "sign", "min", "max", "minimum", "maximum"}
_REWARDS = np.outer([-1, 1], [0, 1e-3, 0.3, 1, 2.5, 7, 40, 900, 1e5, 1e9]).ravel()


def has_aids(env: object) -> bool:
    with every_layer(env) as layers:
        return any(map(is_aid, layers))


def is_aid(layer: object) -> bool:
    if inner_of(layer) is None or _WANTED in vars(layer):
        return False
    return bool(vars(layer).get(_LIFE_SWITCH)) or _ends_with_a_life(layer) or _clips_or_normalizes(layer)


def keep(wrapper: object) -> None:
    """Leave this wrapper on in evaluations, though not those that it put inside itself."""
    vars(wrapper)[_WANTED] = True


def turn_off(chain: Sequence[Any], overrides: Overrides) -> None:
    """`chain` has the outermost layer first."""
    if isinstance(chain[-1], VectorEnv) and type(chain[-1]).__name__.endswith("EnvPool"):
        _check_pool(chain[-1])
    for depth, layer in enumerate(chain):
        if not is_aid(layer):
            continue
        showing = [x for x in chain[:depth] if _may_show_rewards(x)]
        if vars(layer).get(_LIFE_SWITCH):
            overrides.set(layer, _LIFE_SWITCH, False)
        elif _ends_with_a_life(layer):
            overrides.bypass(layer, "step", "reset")
        elif showing:
            # The policy must go on seeing the rewards that it was trained with.
            overrides.pay_from(showing[0], layer.env)
        else:
            overrides.bypass(layer, "step")


def _may_show_rewards(layer: Any) -> bool:
    """As a wrapper does that adds the last reward to the observation."""
    return has_own(layer, "step") and spaces_in(layer)[0] != spaces_in(layer.env)[0]


def pool_options_off(config: Mapping[str, object]) -> dict[str, bool]:
    """The arguments that turn off the aids in a configuration of EnvPool's."""
    return {name: False for name in _POOL_OPTIONS if config.get(name)}


def _check_pool(pool: Any) -> None:
    names = " and ".join(pool_options_off(pool.config))
    if names:
        raise InputError(
            f"a function made an EnvPool with {names}, which an evaluation cannot turn off, so it would not "
            "give the game's score. Name the game as envpool/ID, with its options in env_kwargs. If you mean "
            "that score, pass score_wrapped (--score-wrapped)"
        )


def _ends_with_a_life(layer: object) -> bool:
    return _is_named(layer, _ONE_LIFE)


def _clips_or_normalizes(layer: object) -> bool:
    if _is_named(layer, _REWARD_AID):
        return True
    if isinstance(layer, gym.RewardWrapper) and type(layer).step is gym.RewardWrapper.step:
        return _is_a_clip(vars(layer).get("func", layer.reward), None)
    if isinstance(layer, VectorRewardWrapper) and type(layer).step is VectorRewardWrapper.step:
        return _is_a_clip(vars(layer).get("func", layer.rewards), layer.num_envs)
    return False


def _is_named(layer: object, pattern: re.Pattern[str]) -> bool:
    """A subclass counts, unless it has rewards of its own."""
    for kind in type(layer).__mro__:
        if pattern.fullmatch(kind.__name__):
            return True
        if vars(kind).keys() & {"step", "reward", "rewards"}:
            break
    return False


def _is_a_clip(function: Callable[[Tree], Tree], num_envs: int | None) -> bool:
    """Whether it gives the sign of a reward, or the reward within two bounds."""
    own = function.func if isinstance(function, functools.partial) else function
    words = {getattr(own, "__name__", ""), *getattr(getattr(own, "__code__", None), "co_names", ())}
    # Any other function may draw random numbers, or keep a state, so it is not called.
    if not words & _CLIPPING_WORDS:
        return False
    given = _REWARDS if num_envs is None else [np.full(num_envs, x) for x in _REWARDS]
    # A method may count its calls.
    state = vars(function.__self__) if inspect.ismethod(function) else {}
    before = dict(state)
    try:
        paid = np.array([np.ravel(function(x))[0] for x in given], float)
    except Exception:  # It needs more than a number, so it is no plain clip.
        return False
    finally:
        state.clear()
        state.update(before)
    is_bounded = paid.min() < paid.max() and not np.allclose(paid, _REWARDS)
    clipped = _REWARDS.clip(paid.min(), paid.max())
    return bool(is_bounded and (np.allclose(paid, clipped) or np.array_equal(paid, np.sign(_REWARDS))))
