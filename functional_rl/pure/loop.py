"""`Loop`: a population's whole run on a pure environment, as pure functions of one carry."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._loops import trees as loops
from functional_rl.agents import normalize_rewards
from functional_rl.errors import InputError, check_count, check_limit
from functional_rl.pure import ring, worlds
from functional_rl.pure.acting import WORLD_STREAM
from functional_rl.pure.environment import Env
from functional_rl.pure.prior import Prior
from functional_rl.pure.schedule import Schedule
from functional_rl.pure.stages import Carry, Stages
from functional_rl.settings import check_names
from functional_rl.spaces import actions_of
from functional_rl.transforms.population import per_member, population
from functional_rl.transforms.scan import scan
from functional_rl.types import Agent

_DEFAULTS = {"num_envs": 1, "batch_size": 256, "n_step": 1, "rollout_steps": 2048, "replay_size": 100_000}
_ONLY_IN_TRAIN = (
    "action_masks",
    "anneal_lr",
    "bfloat16",
    "frame_stack",
    "her",
    "normalize_observations",
    "prioritized",
)


class Loop:
    """Acts, steps, stores, samples and updates, with no Python between the steps once it is jitted.

    The options are those of `train`, with the agent's own defaults. A `frl.data.Dataset` fills half of each
    minibatch. A carry holds the population's `state`, its replay or rollout and its environments. Donate it,
    or each call copies the replay.

    >>> import functional_rl as frl
    >>> env = frl.pure.pendulum()
    >>> loop = Loop(frl.agents.td3(env.observation_space, env.action_space, hidden=(8,)), env, batch_size=4)
    >>> carry = loop.init(frl.split(frl.key(0), 2), gravity=[5.0, 10.0])
    >>> loop.train(loop.warm_up(carry, 4), 6).state.step.tolist()
    [6, 6]
    """

    def __init__(
        self,
        agent: Agent,
        env: Env,
        *,
        num_envs: int | None = None,
        batch_size: int | None = None,
        utd: float | None = None,
        replay_size: int | None = None,
        n_step: int | None = None,
        rollout_steps: int | None = None,
        dataset: Any = None,
    ) -> None:
        given = {
            "num_envs": num_envs,
            "batch_size": batch_size,
            "n_step": n_step,
            "rollout_steps": rollout_steps,
        }
        usual = {**_DEFAULTS, **agent.run_defaults}
        counts = {name: usual[name] if x is None else x for name, x in given.items()}
        num_envs, _, n_step, rollout_steps = counts.values()
        replay_size = usual["replay_size"] if replay_size is None else replay_size
        if ignored := sorted(name for name, x in agent.run_defaults.items() if x and name in _ONLY_IN_TRAIN):
            warnings.warn(
                f"frl.train would give this agent {', '.join(ignored)}, which a Loop does not", stacklevel=2
            )
        for name, value in counts.items():
            check_count(name, value)
        check_limit("n_step", n_step, ring.MOST_STEPS_AHEAD)
        check_count("replay_size", replay_size, 2 * num_envs)
        if not isinstance(env, Env):
            raise InputError(f"a Loop needs a pure environment, such as frl.pure.pendulum(), got {env!r}")
        if agent.learns_from == "dataset":
            raise InputError("a Loop needs an agent that learns online, and this one learns from a data set")
        utd = agent.run_defaults.get("utd", 1.0) if utd is None else utd
        if not 1e-6 <= utd < math.inf:
            raise InputError(f"utd must be at least 1e-6, got {utd}")
        check_apart(agent, env)
        ring.check_one_way_ahead(n_step, agent.sequence_length)
        self._env, self._replay_size = env, replay_size
        if dataset is not None and agent.learns_from != "replay":
            raise InputError("only an agent that learns from replay takes a data set beside it")
        prior = None if dataset is None else Prior(dataset.transitions, 0.5)
        agent = normalize_rewards(agent, num_envs) if agent.run_defaults.get("normalize_rewards") else agent
        self._stages = Stages(population(agent), actions_of(env.action_space), **counts, prior=prior)
        self._schedule = Schedule.of(agent, num_envs, warmup=0, utd=utd, rollout_steps=rollout_steps)

    def init(self, keys: Tensor, **settings: Any) -> Carry:
        """The carry of one member for each key. The agent's and the environment's settings are one or [P]."""
        stages, env = self._stages, self._env
        check_names("setting", settings, [*stages.many.settings, *env.settings])
        state = stages.many.init(keys, **{n: x for n, x in settings.items() if n not in env.settings})
        columns = {name: per_member(name, x, len(keys)) for name, x in settings.items()}
        rows: Any = [{name: x[i] for name, x in columns.items()} for i in range(len(keys))]
        world = first_world(env, keys, stages.num_envs, worlds.constants(env, rows, keys.device))
        carry = stages.start(state, keys, world.episodes.obs, warmup=0, horizon=1)
        example = stages.example(stages.choose(carry, world.episodes.obs, world.episodes.steps == 0))
        if stages.is_on_policy:
            return carry._replace(data=stages.empty_rollout(example), world=world)
        return carry._replace(
            data=ring.empty(
                example, self._replay_size, linked=stages.n_step > 1 or bool(stages.many.sequence_length)
            ),
            world=world,
        )

    def warm_up(self, carry: Carry, steps: int) -> Carry:
        """Fill the replay with `steps` of uniformly random actions for each member, and learn nothing."""
        if self._stages.is_on_policy:
            raise InputError("an agent that learns from rollouts has no warm-up")
        count = _times("steps", steps, self._stages.num_envs)
        clock = carry.clock._replace(uniform_until=carry.clock.steps + count)
        return _by_member(functools.partial(_repeated, self._step, count), carry._replace(clock=clock))

    def train(self, carry: Carry, steps: int) -> Carry:
        """Take `steps` for each member, and make the updates that come due. They must fill whole periods."""
        schedule = self._schedule
        period = math.lcm(schedule.period, schedule.num_envs)

        def cycle(carry: Carry) -> Carry:
            for count, calls in schedule.runs(0, period // schedule.num_envs):
                carry = _repeated(self._stages.learn, calls, _repeated(self._step, count, carry))
            return carry

        return _by_member(functools.partial(_repeated, cycle, _times("steps", steps, period)), carry)

    def evaluate(self, carry: Carry, keys: Tensor, episodes: int) -> Tensor:
        """The greedy policy's returns, [P, episodes]. A member's episodes depend on its row of `keys`."""
        check_count("episodes", episodes)
        step = functools.partial(worlds.played, self._stages.many, self._env)
        numbers = torch.arange(episodes, device=keys.device)
        first = worlds.trial(self._stages.many, self._env, carry.state, keys, carry.world.settings, numbers)
        return _by_member(functools.partial(_repeated, step, self._env.max_steps), first).returns

    def _step(self, carry: Carry) -> Carry:
        return worlds.stepped(self._stages, self._env, carry)


def first_world(env: Env, keys: Tensor, num_envs: int, settings: dict[str, Tensor]) -> worlds.World:
    return worlds.begun(env, random.split(random.fold_in(keys, WORLD_STREAM), num_envs), settings)


def check_apart(agent: Agent, env: Env) -> None:
    for name in sorted(agent.settings.keys() & env.settings.keys()):
        raise InputError(f"both the agent and the environment have a setting called {name}; rename one")


def _times(name: str, steps: int, period: int) -> int:
    check_count(name, steps, 0)
    if steps % period:
        raise InputError(f"{name} must be a multiple of {period}, after which the loop repeats; got {steps}")
    return steps // period


def _repeated(fn: Callable[[tree.T], tree.T], count: int, carry: tree.T) -> tree.T:
    return scan(lambda carry, _: (fn(carry), None), carry, length=count)[0] if count else carry


def _by_member(fn: Callable[[tree.T], tree.T], carry: tree.T) -> tree.T:
    result: tree.T = loops.by_member(fn, carry)
    return result
