"""`from_module`: an ordinary `nn.Module` as a `Network`."""

import contextlib
import copy
import random as python_random
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from functional_rl import _torch, random, tree
from functional_rl.errors import InputError
from functional_rl.nets.network import Network, check_variables
from functional_rl.nets.pure_layers import PureLayers
from functional_rl.tree import Tree
from functional_rl.types import Variables


@dataclass(frozen=True)
class ModuleNetwork(Network):
    """A `Network` that runs copies of `template` on the variables that it is given."""

    template: nn.Module


def from_module(factory: Callable[[], nn.Module]) -> Network:
    """Make a `Network` of an unchanged module. `factory` builds a new one at each call.

    `init` runs the factory with the global generators seeded from the key, and restores them.
    Variables keep the module's own names; frozen parameters are among the buffers. Dropout,
    `torch.rand` and `torch.randn` (and their `_like` forms) follow the key of `apply`. Any other
    draw in `forward` is refused.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"from_module takes a function that builds a module, as in from_module(lambda: MyModule()), got "
            f"a {type(factory).__name__}; for trained modules use frl.ensemble([first, second, ...])"
        )
    first = _build(factory, random.key(0))

    def init(key: Tensor) -> Variables:
        module = _build(factory, key)
        if module is first:
            raise InputError(
                "the factory returned the same module twice; it must build a new one at each call"
            )
        return variables_of([first, module], key.device)[1]

    return _network(first, init)


def from_trained(modules: Sequence[nn.Module]) -> tuple[Network, Variables]:
    """One member's network, and the modules' variables stacked."""
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise InputError("an ensemble of trained modules takes a list of one or more nn.Module")
    each = variables_of(modules, torch.device("cpu"))
    return _network(
        modules[0], lambda key: tree.map(lambda x: x.to(key.device, copy=True), each[0])
    ), tree.stack(each)


def _build(factory: Callable[[], nn.Module], key: Tensor) -> nn.Module:
    with _seeded(int(random.integers(key, (), 0, 1 << 62))), torch.device("cpu"):
        module = factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"the factory must return an nn.Module, got a {type(module).__name__}")
    return module


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    saved = torch.get_rng_state(), np.random.get_state(), python_random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    python_random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        python_random.setstate(saved[2])


def variables_of(modules: Sequence[nn.Module], device: torch.device) -> list[Variables]:
    """Copy each module's tensors. One forward pass serves them all, so all else must be equal."""
    found = []
    for module in modules:
        named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        for name, x in named.items():
            if nn.parameter.is_lazy(x):
                raise InputError(f"{name} has no shape yet; call a lazy module once inside the factory")
        trained = {name for name, x in module.named_parameters() if x.requires_grad}
        copies = {name: x.detach().to(device, copy=True).contiguous() for name, x in named.items()}
        found.append(Variables({n: copies.pop(n) for n in named if n in trained}, copies))
    first, *others = (_description(*pair) for pair in zip(modules, found, strict=True))
    for other in others:
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"the modules differ in {name}: {str(first.get(name))[:80]} against {str(other.get(name))[:80]}. "
                    "Members may differ only in the values of parameters and registered buffers"
                )
    return found


def _description(module: nn.Module, variables: Variables) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: (x.dtype, list(x.shape)) for name, x in tree.named_leaves(variables).items()
    }
    for path, part in module.named_modules():
        found[f"the type of {path or 'the module'}"] = type(part).__name__
        for name, value in vars(part).items():
            if name == "training" or name in _torch.MODULE_INTERNALS:
                continue
            if isinstance(value, Tensor | np.ndarray) and not getattr(value, "requires_grad", False):
                value = value.tolist()
            elif not all(isinstance(x, int | float | str) for x in tree.leaves(value)):
                value = getattr(value, "__qualname__", None)
            found[f"{path}.{name}".lstrip(".")] = repr(value)
    return found


def _network(module: nn.Module, init: Callable[[Tensor], Variables]) -> Network:
    [names] = variables_of([module], torch.device("cpu"))
    params, buffers, statistics = list(names.params), list(names.buffers), set(dict(module.named_buffers()))
    # A copy for each mode, so that a call switches nothing. train() may be overridden to return None.
    by_mode = (copy.deepcopy(module), copy.deepcopy(module))
    for training, own in enumerate(by_mode):
        own.train(bool(training))

    def forward(variables: Variables, inputs: tuple[Tree, ...], key: Tensor | None, training: bool) -> Any:
        check_variables(variables, params, buffers)
        # Copies, because a module may write to its inputs and buffers.
        inputs = tree.map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs)
        tensors = {**variables.params, **variables.buffers}
        tensors |= {name: tensors[name].clone() for name in statistics}
        with _naming_the_layer(), _torch.refusing_generators(), PureLayers(key, training):
            output = torch.func.functional_call(by_mode[training], tensors, inputs)
        changed = {name: tensors[name].detach() for name in statistics if training}
        return output, {**variables.buffers, **changed}

    return ModuleNetwork(init, forward, by_mode[False])


@contextlib.contextmanager
def _naming_the_layer() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, InputError) as error:
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        layer = ["the module", *(type(x).__name__ for x in owners if isinstance(x, nn.Module))][-1]
        if isinstance(error, InputError):
            raise InputError(f"{layer}: {error}") from error
        if "random operation" in str(error):
            raise InputError(f"{layer}: {_torch.GENERATOR_ADVICE}") from error
        if any(sign in str(error) for sign in ("vmap", "Batching rule", "atched")):
            raise InputError(
                f"vmap cannot batch {layer}. Pass sequential=True to frl.ensemble, and to frl.population or "
                "frl.train if you use them, to loop over the members instead"
            ) from error
        raise
