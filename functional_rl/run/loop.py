"""Picks a run's simulator and storage, and hands them to the training loop."""

from collections.abc import Callable

import torch

from functional_rl import tree
from functional_rl._base.memory import check_fits
from functional_rl.core.batches import Transition
from functional_rl.core.protocols import Storage
from functional_rl.data.datasets.dataset import Dataset, reward_scale
from functional_rl.data.replay import ring
from functional_rl.data.storages import DatasetStorage, RolloutStorage
from functional_rl.envs.host.shared_values import SharedValues
from functional_rl.envs.host.simulator import HostSimulator
from functional_rl.envs.pure import Env
from functional_rl.envs.pure.simulator import PureSimulator
from functional_rl.run import dry_run
from functional_rl.run.replays import Start, replay_storage
from functional_rl.spaces import actions_of, check_choices
from functional_rl.training.carry import Carry, Drawn
from functional_rl.training.collecting import Collecting, example_of
from functional_rl.training.driver import Compiling, Driver
from functional_rl.training.learning import Learning
from functional_rl.training.overlap import Overlap
from functional_rl.transforms.in_place import own_copy
from functional_rl.transforms.jit import jit_is_disabled
from functional_rl.tree import Tree

_OBSERVED_AT_ONCE = 8192


def make_driver(start: Start) -> Driver:
    plan, options = start.plan, start.plan.options
    stride = plan.num_envs * (options.overlap or 1)
    # An overlapped run learns from whole blocks, and not from its last.
    steps = max(options.steps // stride - bool(options.overlap), 0) * stride
    learns = plan.dataset is not None or dry_run.will_learn(plan.schedule, steps)
    carry = Carry.first(start.state, start.keys, horizon=start.first_steps, anneal_lr=options.anneal_lr)
    metrics = getattr(start.state, "metrics", {})
    carry = carry._replace(
        metric_sums={n: torch.zeros_like(x, dtype=torch.float64) for n, x in metrics.items()}
    )
    collecting, storage, carry = (
        _online(start, carry, learns) if plan.dataset is None else _offline(start, carry)
    )
    learning = Learning(start.many, storage, plan.schedule.num_envs, plan.schedule.rollout_steps)
    if jit_is_disabled() and plan.agent.learns_from != "replay" and learns:
        learning.update(learning.sample(carry))  # Compiling would have shown a faulty part.
    key = plan.compile_cache_key
    collecting_key = plan.compile_cache_key_with(plan.env) if isinstance(plan.env, Env) else key
    compiling = Compiling(learns, key, collecting_key, ring.overwriting, _watcher(start))
    numbers = [member.number for member in plan.members]
    return Driver(collecting, learning, plan.schedule, carry, numbers, compiling, _overlap(start, storage))


def stages_in_python(driver: Driver) -> str:
    """A sentence that names them, with the reasons; or nothing."""
    if jit_is_disabled():
        return "Every stage runs in Python, because jit is off."
    listed = "; ".join(f"{stage}, because {reason}" for stage, reason in driver.in_python.items())
    return listed and f"Stages that run in Python: {listed}. The others are compiled."


def _having_observed(start: Start, dataset: Dataset) -> Tree:
    """The first state, after its normalisers have seen the whole data set."""
    state, observe, keys = start.state, start.many.observe, start.keys
    for first in range(0, len(dataset) if observe else 0, _OBSERVED_AT_ONCE):
        rows = tree.take(dataset.transitions, slice(first, first + _OBSERVED_AT_ONCE))
        assert observe
        state = observe(state, tree.map(lambda x: x.to(keys.device).expand(len(keys), *x.shape), rows))
    return state


def _offline(start: Start, carry: Carry) -> tuple[None, Storage, Carry]:
    plan, many = start.plan, start.many
    assert plan.dataset is not None
    dataset, state = plan.dataset.to(start.keys.device), _having_observed(start, plan.dataset)
    memory = ()
    if many.init_memory and many.sequence_length:
        obs = dataset.sample(start.keys, (1,)).obs
        extras = many.explore(state, many.init_carry(state, obs, start.keys), obs, start.keys)[1]
        memory = tree.map(lambda x: torch.zeros_like(x[0, 0]), extras["memory"])
    scale = reward_scale(dataset) if plan.options.normalize_rewards else 1.0
    storage = DatasetStorage(
        dataset, plan.batch_shape, plan.options.n_step, many.sequence_length, scale, memory
    )
    return None, storage, own_copy(carry._replace(state=state))


def _online(start: Start, carry: Carry, learns: bool) -> tuple[Collecting, Storage, Carry]:
    plan, options = start.plan, start.plan.options
    if options.online and plan.prior is not None and not options.init_from:
        carry = carry._replace(state=_having_observed(start, plan.prior))
    collecting, carry = _collecting(start, carry)
    assert carry.choice
    example = example_of(carry.choice, collecting.simulator.signals)
    if plan.agent.learns_from == "rollouts":
        size = options.rollout_steps * sum(x.nbytes for x in tree.leaves(example))
        check_fits("the rollout", size, start.keys.device, "lower rollout_steps or the number of members")
        rollouts = RolloutStorage(options.rollout_steps)
        return collecting, rollouts, carry._replace(data=rollouts.empty(example))
    storage, data = replay_storage(start, example)
    drawn = _tried(start, storage, example) if learns else None
    return collecting, storage, carry._replace(data=data, drawn=drawn or ())


def _collecting(start: Start, carry: Carry) -> tuple[Collecting, Carry]:
    """The carry gets buffers for all that the stages hand on."""
    plan, many, keys = start.plan, start.many, start.keys
    simulator: PureSimulator | HostSimulator
    if isinstance(plan.env, Env):
        simulator = PureSimulator(plan.env, plan.num_envs, many.signals, is_checked=True)
        world = simulator.reset(keys, [member.settings for member in plan.members])
    else:
        assert start.envs
        simulator = HostSimulator(start.envs, keys.device)
        world = simulator.reset(keys)
    collecting = Collecting(many, actions_of(plan.spaces[1]), simulator)
    if many.action_mask:
        check_choices(collecting.actions, many.action_mask(simulator.shown(world)[0]))
    if plan.agent.assumes.limits_rewards:
        extremes = torch.tensor([torch.inf, -torch.inf], device=keys.device)
        carry = carry._replace(reward_range=extremes.expand(len(keys), 2))
    # Trained weights fill the replay better than chance does.
    warmup = 0 if plan.options.init_from else plan.schedule.warmup
    carry = own_copy(collecting.choose(collecting.start(carry, world, warmup)))
    if simulator.buffers is None:
        return collecting, carry
    assert carry.choice
    action, outcome = simulator.buffers
    carry = carry._replace(world=world, choice=carry.choice._replace(action=action), outcome=outcome)
    return collecting, carry._replace(step=own_copy(collecting.record(carry).step))


def _tried(start: Start, storage: Storage, example: Transition) -> Drawn | None:
    """Try an update from the replay. Return buffers for its batches, if Python hands them over."""
    # Compiling shows a faulty part too, and the built-in recipes have tests for the other checks.
    is_doubtful = jit_is_disabled() or not start.plan.compile_cache_key or start.plan.options.replay
    if not (is_doubtful or storage.in_python):
        return None
    batch = dry_run.example_batch(start, example)
    if is_doubtful:
        dry_run.dry_run_update(start, batch)
    errors = start.keys.new_zeros(batch.reward.shape[:3], dtype=torch.float32)
    return Drawn(own_copy(batch), (), errors if storage.is_prioritized else ())


def _watcher(start: Start) -> Callable[[], bool] | None:
    """A user's environment or replay may change a value that a compiled agent of the user's closes over."""
    if start.plan.compile_cache_key or jit_is_disabled() or not start.envs:
        return None
    if start.plan.options.replay:
        return lambda: True
    return SharedValues(start.many, start.envs).may_have_changed if start.envs._runs_users_code else None


def _overlap(start: Start, storage: Storage) -> Overlap | None:
    options, signals = start.plan.options, start.signals
    if not (options.overlap and start.envs):
        return None
    shares_generators = start.envs._runs_users_code and bool(storage.in_python)
    may_draw = bool(options.replay) and "sample" in storage.in_python
    # Tracing a replay's first sample touches the global generators too.
    return Overlap(
        options.overlap,
        lambda calls: shares_generators and (may_draw or not calls),
        lambda: bool(signals.pending),
    )
