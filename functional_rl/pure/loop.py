"""`Loop`: a population's whole run on a pure environment, as pure functions of one carry."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError, check_count
from functional_rl._base.memory import SMALL_BYTES, check_fits
from functional_rl._base.torch_transforms import inside_transform
from functional_rl._scan import trees as loops
from functional_rl.core.agent import Agent
from functional_rl.core.batches import Transition
from functional_rl.core.settings import check_names
from functional_rl.data.replay import ring
from functional_rl.envs.pure import worlds
from functional_rl.envs.pure.environment import Env
from functional_rl.pure.loop_options import options_of, prior_of, wrapped
from functional_rl.spaces import actions_of
from functional_rl.training.acting import WORLD_STREAM
from functional_rl.training.schedule import Schedule
from functional_rl.training.stages import Carry, Stages
from functional_rl.transforms.population import per_member, population
from functional_rl.transforms.scan import scan


class Loop:
    """Acts, steps, stores, samples and updates, with no Python between the steps once it is jitted.

    The options are those of `train`, with its defaults and the agent's own. `anneal_lr` needs the `steps` of
    the whole run. A `frl.data.Dataset` fills the agent's `dataset_share` of each minibatch, or else half. A
    carry holds the population's `state`, its replay or rollout and its environments. Donate it, or each call
    copies the replay.

    >>> import functional_rl as frl
    >>> env = frl.pure.pendulum()
    >>> loop = Loop(frl.agents.td3(env.observation_space, env.action_space, hidden=(8,)), env, replay_size=99)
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
        anneal_lr: bool | None = None,
        steps: int | None = None,
    ) -> None:
        if not isinstance(env, Env):
            raise InputError(f"a Loop needs a pure environment, such as frl.pure.pendulum(), got {env!r}")
        options = options_of(
            agent,
            num_envs=num_envs,
            batch_size=batch_size,
            utd=utd,
            replay_size=replay_size,
            n_step=n_step,
            rollout_steps=rollout_steps,
            anneal_lr=anneal_lr,
            steps=steps,
        )
        check_apart(agent, env)
        counts = {name: options[name] for name in ("num_envs", "batch_size", "n_step", "rollout_steps")}
        prior, agent = prior_of(agent, dataset), wrapped(agent, env, options)
        if prior:
            agent.assumes.check_rewards(dataset.transitions.reward)
        many = population(agent, sequential=bool(options.get("sequential")))
        self._env, self._options = env, options
        self._stages = Stages(many, actions_of(env.action_space), **counts, prior=prior)
        self._schedule = Schedule.of(
            agent, options["num_envs"], warmup=0, utd=options["utd"], rollout_steps=options["rollout_steps"]
        )

    def init(self, keys: Tensor, **settings: Any) -> Carry:
        """The carry of one member for each key. The agent's and the environment's settings are one or [P]."""
        stages, env = self._stages, self._env
        check_names("setting", settings, [*stages.many.settings, *env.settings])
        state = stages.many.init(keys, **{n: x for n, x in settings.items() if n not in env.settings})
        columns = {name: per_member(name, x, len(keys)) for name, x in settings.items()}
        rows: Any = [{name: x[i] for name, x in columns.items()} for i in range(len(keys))]
        world = first_world(env, keys, stages.num_envs, worlds.constants(env, rows, keys.device))
        timing = {"horizon": self._options["steps"] or 1, "anneal_lr": self._options["anneal_lr"]}
        carry = stages.start(state, keys, world.episodes.obs, warmup=0, **timing)
        example = stages.example(stages.choose(carry, world.episodes.obs, world.episodes.steps == 0))
        self._check_memory(example)
        if stages.is_on_policy:
            return carry._replace(data=stages.empty_rollout(example), world=world)
        return carry._replace(
            data=ring.empty(
                example,
                self._options["replay_size"],
                linked=stages.n_step > 1 or bool(stages.many.sequence_length),
            ),
            world=world,
        )

    def warm_up(self, carry: Carry, steps: int | None = None) -> Carry:
        """Fill the replay with `steps` of uniformly random actions for each member, and learn nothing.

        Without `steps`, it takes the `warmup` that `train` would.
        """
        if self._stages.is_on_policy:
            raise InputError("an agent that learns from rollouts has no warm-up")
        envs = self._stages.num_envs
        count = -(-self._options["warmup"] // envs) if steps is None else _times("steps", steps, envs)
        clock = carry.clock._replace(uniform_until=carry.clock.steps + count)
        carry = _by_member(functools.partial(_repeated, self._step, count), carry._replace(clock=clock))
        return self._with_checked_rewards(carry)

    def train(self, carry: Carry, steps: int) -> Carry:
        """Take `steps` for each member, and make the updates that come due. They must fill whole periods."""
        schedule = self._schedule
        period = math.lcm(schedule.period, schedule.num_envs)

        def cycle(carry: Carry) -> Carry:
            for count, calls in schedule.runs(0, period // schedule.num_envs):
                carry = _repeated(self._learn, calls, _repeated(self._step, count, carry))
            return carry

        count = _times("steps", steps, period)
        self._check_within_the_run(carry, steps)
        return self._with_checked_rewards(_by_member(functools.partial(_repeated, cycle, count), carry))

    def evaluate(self, carry: Carry, keys: Tensor, episodes: int) -> Tensor:
        """The greedy policy's returns, [P, episodes]. A member's episodes depend on its row of `keys`."""
        check_count("episodes", episodes)
        self._with_checked_rewards(carry)
        step = functools.partial(worlds.played, self._stages.many, self._env)
        numbers = torch.arange(episodes, device=keys.device)
        first = worlds.trial(self._stages.many, self._env, carry.state, keys, carry.world.settings, numbers)
        return _by_member(functools.partial(_repeated, step, self._env.max_steps), first).returns

    def _step(self, carry: Carry) -> Carry:
        return worlds.stepped(self._stages, self._env, carry)

    def _learn(self, carry: Carry) -> Carry:
        if self._options["anneal_lr"]:
            # Compiled calls cannot be refused after the last step, and a rate below 0 would unlearn.
            begun = (carry.clock.steps - self._stages.rollout_steps) * self._stages.num_envs
            carry = carry._replace(clock=carry.clock._replace(horizon=carry.clock.horizon.maximum(begun)))
        return self._stages.learn(carry)

    def _check_within_the_run(self, carry: Carry, steps: int) -> None:
        if not self._options["anneal_lr"]:
            return
        taken = 0 if inside_transform() else int(carry.clock.steps.max()) * self._stages.num_envs
        if taken + steps - self._schedule.period >= self._options["steps"]:
            raise InputError(
                f"anneal_lr brings the rate to 0 at step {self._options['steps']}, and this call would go on "
                f"to step {taken + steps}; give the Loop the steps of the whole run"
            )

    def _check_memory(self, example: Transition) -> None:
        name = "rollout_steps" if self._stages.is_on_policy else "replay_size"
        rows = self._options[name] // (1 if self._stages.is_on_policy else self._stages.num_envs)
        size = rows * sum(x.nbytes for x in tree.leaves(example))
        if size > SMALL_BYTES and not inside_transform() and not example.reward.is_meta:
            check_fits("this loop's data", size, example.reward.device, f"lower {name}")

    def _with_checked_rewards(self, carry: Carry) -> Carry:
        if not self._stages.is_on_policy:
            self._stages.many.assumes.check_rewards(carry.data.rows.reward)
        return carry


def first_world(env: Env, keys: Tensor, num_envs: int, settings: dict[str, Tensor]) -> worlds.World:
    return worlds.reset_all(env, random.split(random.fold_in(keys, WORLD_STREAM), num_envs), settings)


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
