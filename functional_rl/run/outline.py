"""What an environment is made of, as far as that shows without playing it."""

import hashlib
import re
from typing import NamedTuple

import gymnasium as gym

from functional_rl.envs.host.sources import layers_of
from functional_rl.run.credentials import is_credential

_USUAL = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
# The library's own layers that folders of format 2 list. Any other one says nothing of the user's task.
_LISTED = ("Team", "WithMasks", "PureAsGymnasium", "Batched")


class Outline(NamedTuple):
    """`text` has the classes and a hash of the registered arguments. `is_stock` is for Gymnasium's own."""

    text: str = ""
    time_limit: int | None = None
    is_stock: bool = False


def outline(env: object) -> Outline:
    layers = [x for x in layers_of(env) if not isinstance(x, _USUAL) and _is_listed(type(x))]
    spec = getattr(layers[-1], "spec", None) if layers else None
    plain = {name: x for name, x in (spec.kwargs if spec else {}).items() if isinstance(x, int | float | str)}
    words = [*(type(x).__name__ for x in layers), *(f"{name}={x}" for name, x in sorted(plain.items()))]
    limits = [x._max_episode_steps for x in layers if isinstance(x, gym.wrappers.TimeLimit)]
    is_stock = spec is not None and str(spec.entry_point).startswith("gymnasium.")
    # A map, or a file such as a model's XML, may be the user's own.
    is_stock &= all(map(_is_a_switch, spec.kwargs.values() if spec else ()))
    is_stock &= all(type(x).__module__.startswith(("gymnasium.", "functional_rl.")) for x in layers)
    return Outline(hashed(" ".join(words)), min(limits, default=None), is_stock)


def hashed(text: str) -> str:
    """An outline with a hash in place of its NAME=VALUE words, which the library was never handed."""
    classes, *arguments = re.split(r" (?=\w+=)", text)
    pairs = [word.partition("=") for word in arguments]
    # A new key, or a window to watch in, makes no new task.
    lasting = [(name, x) for name, _, x in pairs if name != "render_mode" and not is_credential(name, x)]
    return f"{classes} #{hashlib.sha256(repr(lasting).encode()).hexdigest()[:8]}" if lasting else classes


def _is_a_switch(argument: object) -> bool:
    return (
        bool(re.fullmatch(r"\w*", argument))
        if isinstance(argument, str)
        else isinstance(argument, int | float | None)
    )


def _is_listed(kind: type) -> bool:
    return not kind.__module__.startswith("functional_rl.") or kind.__name__ in _LISTED
