"""A population's copies of a pure environment, for training and for evaluation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._non_finite.watching import Role, watched_by_member
from functional_rl.core.agent import Agent
from functional_rl.core.protocols import Absent
from functional_rl.core.settings import resolve
from functional_rl.envs.pure.environment import Env, Episode, Outcome
from functional_rl.spaces import actions_of, has_no_choice, torch_dtype, with_open_masks
from functional_rl.training import acting
from functional_rl.tree import Tree

_RESET = Role("the pure environment's reset", ("key", "settings"))
_STEP = Role("the pure environment's step", ("episode", "action", "key", "settings"), ("episode", "outcome"))


class World(NamedTuple):
    """`episodes` and their `keys` lead with [P, N], and `settings` with [P].

    `outside` notes observations that lay outside their space, where a run looks for those.
    """

    episodes: Episode
    keys: Tensor
    settings: dict[str, Tensor]
    outside: Tensor | Absent = ()


def constants(
    env: Env, rows: Sequence[Mapping[str, SupportsFloat]], device: torch.device
) -> dict[str, Tensor]:
    """From each member's settings, those of the environment."""
    own = [resolve(env.settings, {n: x for n, x in row.items() if n in env.settings}) for row in rows]
    return tree.map(lambda x: x.to(device), tree.stack(own))


def reset_all(env: Env, keys: Tensor, settings: dict[str, Tensor]) -> World:
    first, later = random.split(keys).unbind(2)
    episodes = watched_by_member(_RESET, tree.vmap(tree.vmap(env.begin, (0, None))))(first, settings)
    return tree.map(
        lambda x: x.clone(memory_format=torch.contiguous_format), World(episodes, later, settings)
    )


def advanced(env: Env, world: World, action: Tensor, step: Tensor) -> tuple[World, Outcome]:
    """`step`, [P], is a number that no earlier call had."""
    keys = random.fold_in(world.keys, step[:, None])
    episodes, outcome = watched_by_member(_STEP, tree.vmap(tree.vmap(env.advance, (0, 0, 0, None))))(
        world.episodes, action, keys, world.settings
    )
    return world._replace(episodes=episodes), outcome


def signals_of(env: Env, device: torch.device) -> tuple[str, ...]:
    """The names of the signals that its steps give."""
    key, settings = random.key(0, device), tree.take(constants(env, [{}], device), 0)
    action = actions_of(env.action_space).sample(key, 1)[0].to(torch_dtype(env.action_space))
    return tuple(env.advance(env.begin(key, settings), action, key, settings)[1].signals)


class Trial(NamedTuple):
    """Greedy episodes, [P, N], that are played once each. `steps` is [P].

    `stuck`, [P], says whose action mask has allowed no action. `signals` has each episode's sum of those
    that were asked for.
    """

    state: Tree
    world: World
    returns: Tensor
    playing: Tensor
    steps: Tensor
    memory: Tree
    stuck: Tensor
    signals: dict[str, Tensor]


def trial(
    many: Agent,
    env: Env,
    state: Tree,
    keys: Tensor,
    settings: dict[str, Tensor],
    numbers: Tensor,
    signals: Sequence[str] = (),
) -> Trial:
    """The episodes with these `numbers`, [N], of the members with these `keys`."""
    keys = random.fold_in(random.fold_in(keys, acting.EVALUATION_STREAM)[:, None], numbers)
    returns = keys.new_zeros(keys.shape[:2], dtype=torch.float64)
    world = reset_all(env, keys, settings)
    memory = many.init_memory(state, world.episodes.obs) if many.init_memory else ()
    steps = keys.new_zeros(len(keys))
    sums = {name: torch.zeros_like(returns) for name in signals}
    return Trial(state, world, returns, returns == 0, steps, memory, steps != 0, sums)


def played(many: Agent, env: Env, before: Trial) -> Trial:
    """One more step. A member that gives a NaN action, or is allowed no action, gets NaN returns."""
    _, obs, age = before.world.episodes
    stuck = before.stuck
    if many.action_mask:
        is_empty = has_no_choice(actions_of(env.action_space), many.action_mask(obs))
        # The step is taken in any case, so its action must at least lie in the space.
        obs, stuck = with_open_masks(obs, is_empty), stuck | (is_empty & before.playing).any(1)
    action, memory = acting.greedy(many.act, before.state, obs, before.memory, age == 0)
    usable = acting.usable(action, env.action_space)
    world, outcome = advanced(env, before.world, usable, before.steps)
    is_sound = action.flatten(1).isfinite().all(1) & ~stuck
    reward = acting.where(is_sound, outcome.reward, torch.full_like(outcome.reward, torch.nan))
    returns = before.returns + torch.where(before.playing, reward.double(), 0.0)
    sums = {
        name: total + torch.where(before.playing, outcome.signals[name].double(), 0.0)
        for name, total in before.signals.items()
    }
    playing = before.playing & ~(outcome.terminated | outcome.truncated)
    return Trial(before.state, world, returns, playing, before.steps + 1, memory, stuck, sums)
