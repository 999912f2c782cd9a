"""Action distributions over [B, A] or [B]. A log-probability is one number per row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from functional_rl import random
from functional_rl.ops.losses import check_same_shape
from functional_rl.tree import Tree

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_INSIDE_BOUNDS = 1 - 1e-6
# A logit whose probability is exactly 0, but which gives no NaN.
_FORBIDDEN = -1e30


class Sample(NamedTuple):
    """An action, through which gradients flow where the distribution allows, and its log-probability."""

    action: Tensor
    log_prob: Tensor


class Deterministic(NamedTuple):
    """Always `action`."""

    action: Tensor

    def mode(self) -> Tensor:
        """The greedy action."""
        return self.action

    def sample(self, key: Tensor) -> Sample:
        """Draw an action for each row."""
        return Sample(self.action, torch.zeros_like(self.action[..., 0]))


class Gaussian(NamedTuple):
    """Independent normal entries. Only gSDE fills in `loadings`, and only its exploration reads them."""

    mean: Tensor
    log_std: Tensor
    loadings: Tensor | tuple[()] = ()

    def mode(self) -> Tensor:
        """The greedy action."""
        return self.mean

    def sample(self, key: Tensor) -> Sample:
        """Draw an action for each row."""
        return self.with_noise(random.normal(key, self.mean.shape))

    def with_noise(self, noise: Tensor) -> Sample:
        """The sample that lies `noise` standard deviations from the mean."""
        return Sample(self.mean + self.log_std.exp() * noise, self._log_density(noise))

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability of each row of `action`."""
        check_same_shape(action=action, mean=self.mean)
        return self._log_density((action - self.mean) * (-self.log_std).exp())

    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        return (self.log_std + 0.5 + _LOG_ROOT_TWO_PI).expand_as(self.mean).sum(-1)

    def _log_density(self, noise: Tensor) -> Tensor:
        return (-0.5 * noise.square() - self.log_std - _LOG_ROOT_TWO_PI).sum(-1)


class SquashedGaussian(NamedTuple):
    """tanh of independent normal entries (Haarnoja et al., 2018)."""

    mean: Tensor
    log_std: Tensor
    loadings: Tensor | tuple[()] = ()

    def mode(self) -> Tensor:
        """The greedy action."""
        return self.mean.tanh()

    def sample(self, key: Tensor) -> Sample:
        """Draw an action for each row."""
        return self.with_noise(random.normal(key, self.mean.shape))

    def with_noise(self, noise: Tensor) -> Sample:
        """The sample that lies `noise` standard deviations from the mean before the tanh."""
        raw, log_prob = Gaussian(*self).with_noise(noise)
        return Sample(raw.tanh(), log_prob - _log_tanh_slope(raw))

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability of each row of `action`."""
        raw = action.clamp(-_INSIDE_BOUNDS, _INSIDE_BOUNDS).atanh()
        return Gaussian(*self).log_prob(raw) - _log_tanh_slope(raw)


def _log_tanh_slope(raw: Tensor) -> Tensor:
    # Equals log(1 - tanh(raw)^2), and stays finite where tanh has rounded to 1.
    return (2 * (math.log(2) - raw - softplus(-2 * raw))).sum(-1)


class Categorical(NamedTuple):
    """Indices along the last axis of `logits`."""

    logits: Tensor

    def mode(self) -> Tensor:
        """The greedy action."""
        return self.logits.argmax(-1)

    def sample(self, key: Tensor) -> Sample:
        """Draw an action for each row."""
        uniform = random.uniform(key, self.logits.shape).clamp(min=2.0**-25)
        action = (self.logits - (-uniform.log()).log()).argmax(-1)
        return Sample(action, self.log_prob(action))

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability of each row of `action`."""
        return pick(self.logits.log_softmax(-1), action)

    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        log_p = self.logits.log_softmax(-1)
        # The floor lets a logit of minus infinity mask an action.
        return -(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1)

    def masked(self, mask: Tensor) -> "Categorical":
        """The same without the actions where `mask` is false."""
        return Categorical(torch.where(_allowed(mask), self.logits, _FORBIDDEN))


class MultiCategorical(NamedTuple):
    """Independent indices, [B, entries]. `logits` has the `counts[i]` choices of each entry in turn."""

    logits: Tensor
    counts: tuple[int, ...]

    def mode(self) -> Tensor:
        """The greedy action."""
        return self._each().mode()

    def sample(self, key: Tensor) -> Sample:
        """Draw an action for each row."""
        action, log_prob = self._each().sample(key)
        return Sample(action, log_prob.sum(-1))

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability of each row of `action`."""
        return self._each().log_prob(action).sum(-1)

    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        return self._each().entropy().sum(-1)

    def masked(self, mask: Tensor) -> "MultiCategorical":
        """The same without the choices where `mask` is false."""
        allowed = torch.cat([_allowed(x) for x in mask.split(self.counts, -1)], -1)
        return self._replace(logits=torch.where(allowed, self.logits, _FORBIDDEN))

    def _each(self) -> Categorical:
        most, parts = max(self.counts), self.logits.split(self.counts, -1)
        if most == min(self.counts):
            return Categorical(self.logits.unflatten(-1, (-1, most)))
        return Categorical(torch.stack([pad(x, (0, most - x.shape[-1]), value=-math.inf) for x in parts], -2))


def _allowed(mask: Tensor) -> Tensor:
    """The last observation of an episode may allow nothing, and must still give finite numbers."""
    return mask | ~mask.any(-1, keepdim=True)


class ActionValues(NamedTuple):
    """Each member's value of each action, [N, B, A]. The greedy action has the best mean value.

    With a value head, `outputs`, [N, B, A, M], are what the values were read from.
    """

    values: Tensor
    outputs: Tree = ()

    def mode(self) -> Tensor:
        """The greedy action."""
        return self.values.mean(0).argmax(-1)

    def masked(self, mask: Tensor) -> "ActionValues":
        """The same with a value of minus infinity where `mask`, [B, A], is false."""
        return self._replace(values=torch.where(_allowed(mask), self.values, -math.inf))


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]` row by row. An index out of range gives NaN."""
    check_same_shape(values=values[..., 0], index=index)
    # Unlike gather, a masked sum has a gradient that fuses and is deterministic on a GPU.
    size = values.shape[-1]
    chosen = torch.where(index.unsqueeze(-1) == torch.arange(size, device=index.device), values, 0.0).sum(-1)
    return torch.where((index >= 0) & (index < size), 1.0, torch.nan) * chosen
