"""The laws of a whole `Agent`, checked on random data."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from gymnasium import Space
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base import torch_internals
from functional_rl._base.tracer.recording import trace
from functional_rl._scan.layout import flatten
from functional_rl.core.agent import Agent, Cycle
from functional_rl.core.settings import Setting, check_names
from functional_rl.core.tree_settings import is_tree
from functional_rl.samples import act, observed, staged
from functional_rl.testing import laws, purity
from functional_rl.testing.assertions import assert_finite, assert_no_aliasing
from functional_rl.testing.cases import ROWS, Case
from functional_rl.testing.leaves import copied, differences, fail_if, map_tensors, named_tensors
from functional_rl.transforms.population import population
from functional_rl.tree import Tree

__tracebackhide__ = True

_MEMBERS = 3
_SETTING_STEPS = 3


def _pure(case: Case) -> None:
    agent = case.agent

    def init(key: Tensor) -> Tree:
        return agent.init(key, **case.settings)

    def train_step(state: Tree, batch: Tree) -> Tree:
        return agent.train_step(state, batch)

    def observe(state: Tree, batch: Tree) -> Tree:
        return case.shown(state, batch)

    purity.assert_pure(init, case.key)
    state, batch = case.start()
    purity.assert_pure(case.explore, state, case.obs, case.key)
    acting = functools.partial(act, agent) if agent.init_memory else agent.act
    purity.assert_pure(acting, state, case.obs)
    purity.assert_pure(acting, state, case.obs, case.key)
    for fn in (observe, train_step, agent.td_error):
        if fn is not None:
            purity.assert_pure(fn, state, batch)
    if agent.value is not None:
        purity.assert_pure(agent.value, state, case.obs, act(agent, state, case.obs))


def _finite(case: Case) -> None:
    state, batch = case.start()
    state = case.agent.train_step(state, batch)
    assert_finite({"state": state, "action": act(case.agent, state, case.obs)})


def _no_aliasing(case: Case) -> None:
    state, batch = case.start()
    assert_no_aliasing(_learned(state))
    assert_no_aliasing(_learned(case.agent.train_step(state, batch)))


def _stable_structure(case: Case) -> None:
    def train_step(state: Tree, batch: Tree) -> Tree:
        return case.agent.train_step(case.shown(state, batch), batch)

    state = case.agent.init(case.key, **case.settings)
    laws.assert_stable_structure(train_step, state, case.draw(state, 0))


def _numbers(agent: Agent) -> dict[str, Setting]:
    return {name: x for name, x in agent.settings.items() if not is_tree(x.default)}


def _population_equals_loop(case: Case) -> None:
    agent, many, keys = case.agent, population(case.agent), case.keys(_MEMBERS)
    # Each member has its own settings, which exposes one that is kept outside the state.
    columns = {
        name: [max(setting.low, case.value_of(name) * 0.5**index) for index in range(_MEMBERS)]
        for name, setting in _numbers(agent).items()
    }
    batches, alone = [], []
    for index, key in enumerate(keys):
        state, batch = case.start(index, **{name: column[index] for name, column in columns.items()})
        batches.append(batch)
        actions = {"act": act(agent, state, case.obs), "exploring act": act(agent, state, case.obs, key)}
        alone.append({**actions, "train_step": agent.train_step(state, batch)})
    states, stacked, obs = many.init(keys, **columns), tree.stack(batches), tree.stack([case.obs] * _MEMBERS)
    with torch_internals.without_vmap_fallback():
        states = tree.vmap(functools.partial(observed, agent))(states, stacked) if agent.observe else states
        if agent.periodic:
            states = tree.vmap(lambda state, batch: staged(agent, state, batch, case.key))(states, stacked)
        actions = {"act": act(many, states, obs), "exploring act": act(many, states, obs, keys)}
        together = {**actions, "train_step": many.train_step(states, stacked)}
    fail_if(
        differences(together, tree.stack(alone), case.rtol, case.atol),
        "the population (got) differs from its members run alone (expected)",
    )


def _members_independent(case: Case) -> None:
    states, batches = tree.stack([case.start(index) for index in range(2)])
    step = population(case.agent).train_step
    laws.assert_members_independent(step, states, batches, rtol=case.rtol, atol=case.atol)


def _compiled_equals_eager(case: Case) -> None:
    state, batch = case.start()
    halved = {name: max(s.low, case.value_of(name) / 2) for name, s in _numbers(case.agent).items()}
    later = case.agent.train_step(*case.start(1, **halved))
    then = [(later, case.draw(later, 2))]
    laws.assert_compiled_equals_eager(
        case.agent.train_step, state, batch, then=then, rtol=case.rtol, atol=case.atol
    )


def _fresh_noise(case: Case) -> None:
    state, batch = case.start()
    draws = purity.draws_of_steps(case.agent.train_step, state, (batch,), 2)
    fail_if(purity.reused_keys(draws), "the noise of train_step is frozen")
    # An offline agent never collects, so it need not explore.
    if case.agent.learns_from != "dataset":
        first, second = (act(case.agent, state, case.obs, key) for key in case.keys(2))
        if not differences(first, second):
            raise AssertionError(f"exploration is frozen: two keys give the same {ROWS} actions")


def _settings_have_effect(case: Case) -> None:
    agent = case.agent

    def history(**changed: float) -> Iterator[Tree]:
        state, batch = case.start(0, **changed)
        for index in range(_SETTING_STEPS):
            state = agent.train_step(state, batch)
            errors = agent.td_error(state, batch) if agent.td_error else ()
            yield copied((_learned(state), errors, case.explore(state, case.obs, case.key)))
            batch = case.draw(state, index + 1)
            state = case.shown(state, batch)

    @functools.cache
    def usual(**base: float) -> list[Tree]:
        return list(history(**base))

    def differs(base: dict[str, float], **changed: float) -> bool:
        pairs = zip(history(**base, **changed), usual(**base), strict=True)
        return any(differences(a, b, equal_nan=True) for a, b in pairs)

    if differs({}):
        raise AssertionError("the agent must repeat exactly for a setting's effect to show, but does not")
    # One setting can hide another, as the length of a schedule hides its last value.
    shrunk = [{name: max(s.low, case.value_of(name) / 1000)} for name, s in _numbers(agent).items()]
    dead = []
    for name, setting in _numbers(agent).items():
        values = _other_values(setting, case.value_of(name))
        bases = [base for base in ({}, *shrunk) if name not in base]
        if values and not any(differs(base, **{name: value}) for base in bases for value in values):
            tried = ", ".join(f"{value:g}" for value in [case.value_of(name), *values])
            dead.append(f"{name}: {tried} all give the same result")
    fail_if(dead, f"settings have no effect on {_SETTING_STEPS} steps of learning and exploring")


def _other_values(setting: Setting, value: float) -> list[float]:
    # The extremes wake thresholds and periods that a few steps would not reach.
    high = min(setting.high, setting.suspicious_above)
    wanted = (value / 2, setting.low, value / 1000, 1.0, 2 * value + 1, 2 * value + 2)
    return [x for x in dict.fromkeys(min(max(x, setting.low), high) for x in wanted) if x != value]


def _constant_graph_size(case: Case) -> None:
    step, member = _one_update(population(case.agent)), case.start()

    def nodes(size: int) -> int:
        tensors, layout = flatten(tree.stack([member] * size))
        return len(trace(lambda *x: flatten(step(*layout.fill(x)))[0], tensors).nodes)

    small, large = nodes(2), nodes(64)
    if small != large:
        raise AssertionError(
            f"train_step has {small} operations for 2 members and {large} for 64: it loops over members"
        )


def _follows_device(case: Case) -> None:
    state, batch, obs, key = map_tensors(lambda x: x.to("meta"), (*case.start(), case.obs, case.key))
    try:
        state = staged(case.agent, observed(case.agent, state, batch), batch, key)
        state = _one_update(case.agent)(state, batch)
        greedy, exploring = act(case.agent, state, obs), case.explore(state, obs, key)
        result = {"state": state, "act": greedy, "explore": exploring}
    except RuntimeError as error:
        raise AssertionError(
            "the agent fails on the meta device. It makes a tensor without a device, which would fail on a "
            f"GPU, or reads a tensor's values in Python: {error}"
        ) from error
    strays = [f"{path}: on {x.device}" for path, x in named_tensors(result).items() if not x.is_meta]
    fail_if(strays, "results are not on the device of the arguments")


def _one_update(agent: Agent) -> Callable[[Tree, Tree], Tree]:
    """`train_step`, with only one of a cycle's identical inner updates."""
    cycle = agent.train_step
    if not isinstance(cycle, Cycle):
        return cycle

    def prepare(state: Tree, batch: Tree) -> tuple[Tree, Tree]:
        state, minibatches = cycle.prepare(state, batch)
        return state, tree.map(lambda x: x.narrow(cycle.axis, 0, 1), minibatches)

    return Cycle(prepare, cycle.update, cycle.finish, cycle.axis)


def _learned(state: Tree) -> Tree:
    """The state without the fields that only echo settings or report."""
    fields = state._asdict() if hasattr(state, "_asdict") else state
    if isinstance(fields, dict):
        return {name: x for name, x in fields.items() if name not in ("settings", "metrics")}
    return state


_LAWS = {
    law.__name__.lstrip("_"): law
    for law in (
        _pure,
        _finite,
        _no_aliasing,
        _stable_structure,
        _population_equals_loop,
        _members_independent,
        _fresh_noise,
        _settings_have_effect,
        _follows_device,
        _constant_graph_size,
        _compiled_equals_eager,
    )
}
AGENT_LAWS = tuple(_LAWS)
"""The names of the laws that `assert_agent_laws` checks."""


def assert_agent_laws(
    agent: Agent,
    observation_space: Space[object],
    laws: str | Iterable[str] = AGENT_LAWS,
    *,
    settings: Mapping[str, float] | None = None,
    key: Tensor | None = None,
    size: int = 8,
    steps: int = 4,
    rtol: float = 1e-4,
    atol: float = 1e-4,
) -> None:
    """Assert one, several or all of `AGENT_LAWS` for an agent, on random data.

    Args:
        agent: An agent of one member, not a population.
        observation_space: The Gymnasium space of one observation.
        laws: The name of a law, or several names.
        settings: Values for `agent.init`, in place of the defaults.
        key: Seeds the states and the data, and picks the device. None means `frl.key(0)`.
        size: The rows of a minibatch, or the environments of a rollout.
        steps: The length of a rollout. Only an on-policy agent uses it.
        rtol: The error that is allowed between two ways of running one `train_step`, as a share of the
            expected value's size.
        atol: The error that is allowed on top of that.

    >>> from gymnasium.spaces import Box, Discrete
    >>> space = Box(-1, 1, (3,))
    >>> frl.testing.assert_agent_laws(frl.agents.dqn(space, Discrete(2), hidden=(8,)), space, "finite")
    """
    names = [laws] if isinstance(laws, str) else list(laws)
    check_names("law", names, AGENT_LAWS)
    key = random.key(0) if key is None else key
    case = Case(agent, observation_space, settings or {}, key, size, steps, rtol, atol)
    for name in names:
        try:
            _LAWS[name](case)
        except AssertionError as error:
            raise AssertionError(f"the agent breaks the law {name!r}: {error}") from error.__cause__
