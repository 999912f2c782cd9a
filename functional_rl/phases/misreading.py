"""Refuses a network that an agent would misread, such as an actor that ends in a tanh of its own.

It looks at what the network can return, and not at its layers, so it does not matter how that is written.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl._base.torch_transforms import inside_transform
from functional_rl.core.batches import present
from functional_rl.core.state import Variables
from functional_rl.nets.ensembles import Ensemble
from functional_rl.nets.modules import ModuleNetwork
from functional_rl.nets.recurrence import Recurrent, with_history
from functional_rl.nets.scrambling import ends_linearly, has_bounded_part, possible_outputs, scrambled
from functional_rl.ops.distributions import (
    ActionValues,
    Categorical,
    Gaussian,
    MultiCategorical,
    SquashedGaussian,
)
from functional_rl.phases.learner import Learner
from functional_rl.phases.policies import Policy, bounded_mean_head, gaussian_head, tanh_head
from functional_rl.phases.values import ValueHead
from functional_rl.spaces import Actions, BoxActions, Observations, bounds_of, stored_dtype
from functional_rl.tree import Tree

_ROWS = 4
# The share of each half-range that a policy must be able to reach.
_REACH = 0.999
# From a tanh or a sigmoid, logits differ by at most this.
_SQUASHED_SPREAD = 2.0
# Fewer results than this prove nothing.
_ENOUGH = 5
_KNOWN = (ActionValues, Categorical, Gaussian, MultiCategorical, SquashedGaussian)

# From the results under many weights to what is wrong with them, if anything.
Judge = Callable[[Iterable[Tensor]], str | None]
_is_stored = contextvars.ContextVar("is_stored", default=False)


@contextlib.contextmanager
def as_stored() -> Iterator[None]:
    """Inside, no network is refused. A stored run's weights mean what its networks made of them."""
    token = _is_stored.set(True)
    try:
        yield
    finally:
        _is_stored.reset(token)


def check_networks(
    observations: Observations,
    actions: Actions,
    learners: Sequence[Learner],
    policy: Policy,
    *,
    has_ratio: bool,
) -> None:
    """Try the policy's network, and the learners called `critic` and `value`.

    With `has_ratio`, the update compares an action's chance in one batch with its chance in another.
    """
    if inside_transform() or _is_stored.get():
        return
    faults, is_mixed = [], False
    if not ends_linearly(policy.learner.network):
        with _unless_it_fails():
            obs, variables = _sample(observations, seed=0), _variables_of(policy.learner)
            faults.append(_policy_fault(policy, actions, variables, obs))
            if has_ratio:
                is_mixed = _mixes_rows(policy, variables, obs, _sample(observations, seed=1))
                faults.append(_value_fault(lambda x: _output(policy, x, obs)[1], variables, "value", None))
    for learner in learners:
        is_critic = learner.name in ("critic", "value") and learner.name != policy.learner.name
        if is_critic and not ends_linearly(learner.network):
            with _unless_it_fails():
                faults.append(_critic_fault(learner, actions, _sample(observations, seed=0)))
    fault = next(filter(None, faults), None)
    if fault:
        raise InputError(f"{fault}. If the limit is meant, wrap the network in frl.nets.bounded")
    if is_mixed:
        raise InputError(
            "the actor's output for one observation depends on the others in its batch, so the update would "
            "not see the policy that acted. Give a BatchNorm track_running_stats=True, or use LayerNorm"
        )


def _variables_of(learner: Learner) -> Variables:
    """One member stands for an ensemble."""
    network, key = learner.network, random.key(0, "cpu")
    return tree.stack([network.member.init(key)]) if isinstance(network, Ensemble) else network.init(key)


def _mixes_rows(policy: Policy, variables: Variables, obs: Tree, others: Tree) -> bool:
    beside_others = tree.map(lambda x, y: torch.cat([x[:1], y[1:]]), obs, others)
    weights = scrambled(variables, 0.3, torch.Generator().manual_seed(0), _size(variables))
    first, second = (tree.leaves(_output(policy, weights, x)[0])[0][0] for x in (obs, beside_others))
    return not torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)


def _size(variables: Variables) -> int:
    return sum(x.numel() for x in tree.leaves(variables))


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    """A network that fails here fails again when it is used, where the error says more."""
    with contextlib.suppress(Exception), torch.no_grad():
        yield


def _sample(observations: Observations, seed: int) -> Tree:
    """Rows of valid observations near zero, as networks see them."""
    generator = np.random.default_rng(seed)

    def leaf(space: Any) -> Tensor:
        low, high = (np.asarray(x, float) for x in bounds_of(space))
        start = np.clip(-1.0, low, high)
        width = np.minimum(high - start, 2.0 if space.dtype.kind == "f" else 255.0)
        drawn = start + width * generator.random((_ROWS, *space.shape))
        return torch.from_numpy(drawn if space.dtype.kind == "f" else drawn.round()).to(stored_dtype(space))

    return observations.encode(observations.map(leaf))


def _output(policy: Policy, variables: Variables, obs: Tree) -> Tree:
    network = policy.learner.network
    return network.apply(variables, with_history(obs, {}) if isinstance(network, Recurrent) else obs)


def _policy_fault(policy: Policy, actions: Actions, variables: Variables, obs: Tree) -> str | None:
    def read(variables: Variables) -> Tree:
        return _reading(policy, actions, _output(policy, variables, obs))[0]

    example, judge = _reading(policy, actions, _output(policy, variables, obs))
    if not judge or has_bounded_part(lambda: read(variables)):
        return None
    return judge(possible_outputs(read, variables, example.shape[-1]))


def _critic_fault(learner: Learner, actions: Actions, obs: Tree) -> str | None:
    network, head = learner.network, learner.value_head
    takes_action = learner.name == "critic" and isinstance(actions, BoxActions)
    inputs = (obs, torch.zeros(_ROWS, actions.size, device="cpu")) if takes_action else (obs,)
    # A softmax of one value is a slip in a module that was written for something else.
    is_module = isinstance(network.member if isinstance(network, Ensemble) else network, ModuleNetwork)
    has_several = (head and head.size > 1) or not isinstance(actions, BoxActions)
    if not (is_module or has_several):
        return None
    return _value_fault(lambda own: network.apply(own, *inputs), _variables_of(learner), learner.name, head)


def _value_fault(
    read: Callable[[Variables], Tree], variables: Variables, name: str, head: ValueHead | None
) -> str | None:
    judge = _judge_of_values(name, head)
    if not judge or has_bounded_part(lambda: read(variables)):
        return None
    return judge(possible_outputs(read, variables, _size(variables)))


def _reading(policy: Policy, actions: Actions, output: Tree) -> tuple[Tree, Judge | None]:
    """The part of an output that picks the action, and its judge. A distribution of the user's has none."""
    if policy.head in (tanh_head, bounded_mean_head):
        mean = output if policy.head is tanh_head else gaussian_head(output).mean
        return mean, _judge_of_means(actions, is_squashed=True)
    found = policy.head(output)
    # As for an actor with several heads.
    if not isinstance(found, _KNOWN) and isinstance(found, tuple):
        found = found[0]
    if isinstance(found, Gaussian | SquashedGaussian):
        return found.mean, _judge_of_means(actions, is_squashed=isinstance(found, SquashedGaussian))
    if isinstance(found, Categorical | MultiCategorical):
        return found.logits, _judge_of_logits("actor")
    if isinstance(found, ActionValues):
        values = found.outputs if present(found.outputs) else found.values
        return values, _judge_of_values(policy.learner.name, policy.learner.value_head)
    return None, None


def _judge_of_means(actions: Actions, *, is_squashed: bool) -> Judge | None:
    # Without a tanh of ours, only a bounded Box says how far a mean has to go.
    if not is_squashed and not (type(actions) is BoxActions and actions.space.is_bounded()):
        return None
    needed = math.atanh(_REACH) if is_squashed else _REACH
    low, high = (torch.from_numpy(np.ravel(x).astype(float)) for x in bounds_of(actions.space))
    # An actor whose limit is one of these works in the environment's units, though it reaches every action.
    units = torch.cat([high, -low, (high - low) / 2])
    units = units[(units > 1.01) & (units < 1e6)]
    beyond = max([needed, *(1.01 * units).tolist()])

    def judge(results: Iterable[Tensor]) -> str | None:
        seen = []
        for result in results:
            seen.append(result.flatten(0, -2))
            least, most = torch.cat(seen).aminmax(dim=0)
            reach = torch.minimum(-least, most)
            if (reach > beyond).all():
                return None
        if len(seen) < _ENOUGH:
            return None
        is_wrong = (reach < needed) | torch.isclose(most[:, None], units, rtol=1e-3).any(1)
        if not is_wrong.any():
            return None
        entry = int(is_wrong.nonzero()[0])
        then = "applies a tanh of its own, and then scales" if is_squashed else "scales"
        advice = "Remove the actor's last activation" + " and any scaling" * is_squashed
        return (
            f"the actor's output stays within [{least[entry]:.3g}, {most[entry]:.3g}], as if it ended in a "
            f"tanh, a sigmoid or a clamp. This agent {then} [-1, 1] to the action's bounds, so its actions "
            f"would be wrong. {advice}{'' if is_squashed else ', or end in a plain tanh'}"
        )

    return judge


def _judge_of_logits(name: str) -> Judge:
    def judge(results: Iterable[Tensor]) -> str | None:
        seen = []
        for result in results:
            seen.append(result)
            least, most = torch.stack(seen).aminmax()
            if most - least > _SQUASHED_SPREAD * 1.001 and not _are_chances(seen):
                return None
        if len(seen) < _ENOUGH:
            return None
        return (
            f"the {name}'s outputs stay within [{least:.3g}, {most:.3g}], as if it ended in a softmax, a "
            "sigmoid or a tanh. This agent reads them as logits and applies a softmax of its own, so it "
            "could never be sure of anything. Remove the last activation"
        )

    return judge


def _judge_of_values(name: str, head: ValueHead | None) -> Judge | None:
    if head and head.size > 1 and not head.has_atoms:
        # A head of the user's may well read probabilities.
        return _judge_of_logits(name) if head.reads_logits else None

    def judge(results: Iterable[Tensor]) -> str | None:
        seen = []
        for result in results:
            seen.append(result)
            if not _are_chances(seen) and not _are_chances([x.exp() for x in seen]):
                return None
        if len(seen) < _ENOUGH or not torch.stack(seen).any():
            return None
        return (
            f"the {name}'s outputs are normalised, as if it ended in a softmax or a log_softmax. This agent "
            "reads them as values, which must be free to follow the returns. Remove the last activation"
        )

    return judge


def _are_chances(results: list[Tensor]) -> bool:
    """Whether none is negative and all have one sum, whichever axis a softmax ran along."""
    stacked = torch.stack(results).flatten(1)
    sums = stacked.sum(1)
    is_positive = (stacked >= 0).all() and 0 < sums[0] < math.inf
    return bool(is_positive and torch.allclose(sums, sums[0], rtol=1e-3))
