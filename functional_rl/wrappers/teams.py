"""An on-policy agent for one player, as an agent for all the players of one environment.

Their observations and actions lead with [N, players]. The entry `ABSENT` says who is out of the game, and
`LAST_STEP` holds each player's reward and its two flags, from the step that led to the observation. The
second flag is `CUT_UNSEEN` where a player's time ran out and the game gave it no last observation.
"""

import dataclasses
from collections.abc import Callable

import torch
from gymnasium import Space
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.agent import Acting, Agent, BeforeStep, Cycle, Update, as_acting, as_cycle
from functional_rl.core.batches import Rollout, Transition, present
from functional_rl.core.state import TrainState
from functional_rl.nets import ensembles
from functional_rl.spaces import (
    ABSENT,
    CUT_UNSEEN,
    LAST_STEP,
    actions_of,
    has_no_choice,
    with_open_masks,
    without_entries,
)
from functional_rl.tree import Tree

# With separate weights, these fields of the state lead with the players.
_OWN = ("variables", "targets", "optimizers", "extras")


def as_team(
    agent: Agent, space: Space[object], actions: Space[object], players: int, separate: bool
) -> Agent:
    """`space` is what one player observes, and `actions` is that of the whole team."""
    refusal = "an environment with several players needs an on-policy agent, such as ppo"
    if agent.learns_from != "rollouts" or as_acting(agent).is_plain:
        raise InputError(refusal)
    if agent.signals:
        raise InputError(
            f"this agent reads the signals {', '.join(agent.signals)}, but an environment with several "
            "players does not give each of them its own"
        )
    if agent.periodic:
        raise InputError("an agent with periodic stages cannot play in an environment with several players")
    cycle, greedy = as_cycle(agent, refusal), as_acting(agent).greedy

    def acting(fn: Callable[..., Tree], state: TrainState, *rows: Tree, key: Tensor | None = None) -> Tree:
        def call(state: TrainState, rows: Tree, key: Tensor | None) -> Tree:
            return fn(state, *rows) if key is None else fn(state, *rows, key)

        if not separate:
            return tree.map(lambda x: x.unflatten(0, (-1, players)), call(state, _joined(rows, 0), key))
        keys = None if key is None else random.split(key, players)
        return _first(_each(call, state, _first(rows, 1), keys), 1)

    def seen(obs: Tree) -> Tree:
        obs = tree.map(torch.as_tensor, obs)
        own = without_entries(obs, space)
        if agent.action_mask and agent.action_space:
            # One who is out of the game may have nothing to choose.
            is_empty = has_no_choice(actions_of(agent.action_space), agent.action_mask(own))
            own = with_open_masks(own, obs[ABSENT].bool() & is_empty)
        return own

    def init_carry(state: TrainState, obs: Tree, key: Tensor) -> Tree:
        return acting(agent.init_carry, state, seen(obs), key=key)

    def explore(state: TrainState, carry: Tree, obs: Tree, key: Tensor) -> Tree:
        action, extras, carry = acting(agent.explore, state, carry, seen(obs), key=key)
        return action, extras, _unless_absent(carry, obs)

    def act(state: TrainState, obs: Tree, *memory: Tensor) -> Tree:
        result = acting(greedy, state, seen(obs), *memory)
        return (result[0], _unless_absent(result[1], obs)) if memory else result

    def learning(fn: BeforeStep, state: TrainState, data: Tree) -> tuple[TrainState, Tree]:
        """`fn` returns a state and a tree.

        With separate weights, `data` and that tree lead with the players.
        """
        if not separate:
            return fn(state, data)
        keys = random.split(state.key, players + 1)
        new, others = _each(lambda own, data, key: fn(own._replace(key=key), data), state, data, keys[1:])
        metrics = tree.map(lambda x: x.mean(0), new.metrics)
        return new._replace(settings=state.settings, key=keys[0], step=new.step[0], metrics=metrics), others

    def prepare(state: TrainState, rollout: Rollout) -> tuple[TrainState, Tree]:
        steps = _without_unseen_ends(_of_players(rollout, space), rollout.next_obs[LAST_STEP])
        state, minibatches = learning(
            cycle.prepare, state, _first(steps, 2) if separate else _joined(steps, 1)
        )
        return state, _first(minibatches, 1) if separate else minibatches

    def phase(fn: Update) -> Update:
        return lambda state, data: learning(lambda own, rows: (fn(own, rows), ()), state, data)[0]

    def observe(state: TrainState, rows: Transition) -> TrainState:
        assert agent.observe
        steps = _of_players(
            Rollout.of(rows._replace(extras=()), rows.weight > 0 if present(rows.weight) else ()), space
        )
        own = steps.transitions()
        observed: TrainState = phase(agent.observe)(state, _first(own, 1) if separate else _joined(own, 0))
        return observed

    def init(key: Tensor, **settings: float) -> TrainState:
        states = [agent.init(own, **settings) for own in random.split(key, players)]
        first: TrainState = states[0]
        return first._replace(**{name: getattr(tree.stack(states), name) for name in _OWN})

    init_memory = agent.init_memory
    return dataclasses.replace(
        agent,
        init=init if separate else agent.init,
        train_step=Cycle(prepare, phase(cycle.update), phase(cycle.finish)),
        act=Acting(act, explore, init_carry),
        explore=explore,
        init_carry=init_carry,
        init_memory=init_memory and (lambda state, obs: acting(init_memory, state, seen(obs))),
        observe=agent.observe and observe,
        value=None,
        action_space=actions,
        action_mask=None,
        critic_only=(*agent.critic_only, ABSENT, LAST_STEP),
    )


def _each(fn: Callable[..., Tree], state: TrainState, *rest: Tree) -> Tree:
    def one(own: dict[str, Tree], *rest: Tree) -> Tree:
        return fn(state._replace(**own), *rest)

    return ensembles.over_members(one, False)({name: getattr(state, name) for name in _OWN}, *rest)


def _first(value: Tree, axis: int) -> Tree:
    return tree.map(lambda x: x.movedim(axis, 0), value)


def _joined(value: Tree, axis: int) -> Tree:
    return tree.map(lambda x: x.flatten(axis, axis + 1), value)


def _unless_absent(remembered: Tree, obs: Tree) -> Tree:
    """A player who joins later starts with nothing in mind."""
    absent = torch.as_tensor(obs[ABSENT]).bool()
    return tree.map(lambda x: x.masked_fill(absent.view(*absent.shape, *[1] * (x.ndim - 2)), 0), remembered)


def _without_unseen_ends(steps: Rollout, outcomes: Tensor) -> Rollout:
    """Such a step has no next value, so its episode is cut one step earlier."""
    unseen = outcomes[..., 2] == CUT_UNSEEN
    is_before = torch.cat([unseen[1:], torch.zeros_like(unseen[:1])])
    return steps._replace(truncated=steps.truncated | is_before, valid=steps.valid & ~unseen)


def _of_players(steps: Rollout, space: Space[object]) -> Rollout:
    reward, terminated, truncated = steps.next_obs[LAST_STEP].unbind(-1)
    playing = steps.obs[ABSENT] == 0
    return Rollout(
        without_entries(steps.obs, space),
        steps.action,
        reward,
        terminated != 0,
        without_entries(steps.next_obs, space),
        (truncated != 0) | steps.truncated.bool()[..., None],
        steps.extras,
        playing & steps.valid.bool()[..., None] if present(steps.valid) else playing,
    )
