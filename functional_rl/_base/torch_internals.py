"""The private or experimental torch APIs that the library uses, apart from Inductor's. Each has a test."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch.utils import _python_dispatch

from functional_rl._base.errors import InputError

FlatFn = Callable[..., Sequence[Tensor]]

# The attributes that torch itself puts on every module.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
GENERATOR_ADVICE = (
    "it draws from torch's global generator. Only dropout layers, torch.rand and torch.randn follow the key"
)
# `(shape, strides, dtype)`, as plain tuples, to a new CPU tensor. It takes a quarter of `torch.empty`'s time.
empty_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined, unused-ignore]
_IS_NESTED = operator.attrgetter("is_nested")


class VmapInfo(Protocol):
    """What torch tells the vmap rule of an operator."""

    batch_size: int


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every operator inside its block."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports Dynamo, which takes seconds, only to tell it to stay out.
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call, unused-ignore]
        hide_from_dynamo(cls.__torch_dispatch__)


def hide_from_dynamo(fn: Any) -> None:
    """Have `torch.compile` call the function as it is. Unlike torch's own way, this imports nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skipping = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(fn.__code__, skipping)
    fn._torchdynamo_disable, fn._torchdynamo_disable_msg = True, None


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """The functions that run before and after the module's own `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hook(module: torch.nn.Module) -> str | None:
    """The method that put a hook on the module's backward pass, if one did."""
    if module._backward_pre_hooks:
        return "register_full_backward_pre_hook"
    if module._backward_hooks:
        return "register_full_backward_hook" if module._is_full_backward_hook else "register_backward_hook"
    return None


def global_backward_hooks() -> list[str]:
    """The functions that put a hook on every module's backward pass."""
    modules = torch.nn.modules.module
    kinds = {
        "register_module_full_backward_pre_hook": modules._global_backward_pre_hooks,
        "register_module_full_backward_hook": modules._global_backward_hooks,
    }
    return [name for name, hooks in kinds.items() if hooks]


def tensor_hook(x: Tensor) -> str | None:
    """The method that put a hook on the tensor's gradient, if one did."""
    if x._backward_hooks:
        return "register_hook"
    return "register_post_accumulate_grad_hook" if x._post_accumulate_grad_hooks else None


def saved_tensor_hooks() -> object:
    """The innermost pair of hooks on what autograd saves, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def written_arguments(op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """The arguments that this call of an ATen operator writes to."""
    if getattr(op, "_opname", None) in ("native_batch_norm", "cudnn_batch_norm"):
        # Their schemas hide that training moves the running statistics.
        return [x for x in args[3:5] if x is not None and args[5]]
    if getattr(op, "_opname", None) == "batch_norm_update_stats":
        return [x for x in args[1:3] if x is not None]
    if not hasattr(op, "_schema") or not op._schema.is_mutable:
        return []
    arguments = op._schema.arguments
    given = dict(zip([a.name for a in arguments], args, strict=False), **kwargs)
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """The arguments that a traced operator writes to."""
    written: list[fx.Node] = []
    fx.map_arg(written_arguments(node.target, node.args, node.kwargs), written.append)
    return written


def returns_argument(op: Any) -> bool:
    """Whether an operator that writes gives back what it wrote to, as `add_` does."""
    return any(result.alias_info for result in op._schema.returns)


def as_view(op: Any) -> Any:
    """`squeeze` for `squeeze_`, and so on. None for an operator that changes more than shape and strides."""
    if torch.Tag.inplace_view not in op.tags:
        return None
    overload = "int" if op is torch.ops.aten.transpose_.default else op._overloadname
    view = getattr(getattr(torch.ops.aten, op._opname.removesuffix("_"), None), overload, None)
    return view if getattr(view, "is_view", False) else None


def alike(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test for as many tensors of these classes, kinds, shapes, strides, dtypes and devices."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # Asking a nested tensor for its shape would abort the process.
    return lambda *others: not any(map(_IS_NESTED, others)) and check(*others)


def negated(x: Tensor) -> Tensor:
    """A view that stands for `-x`, as the imaginary part of a conjugate does."""
    return torch._neg_view(x)


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """Switch autocast off on every device, inside the block."""
    return torch._C._DisableAutocast()  # type: ignore[return-value, unused-ignore]


def write_count(tensor: Tensor) -> int:
    """A number that grows with every in-place write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def draws_numbers(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether this call of an ATen operator draws from a generator."""
    # Our own operators carry the tag only to keep the tracer from running them.
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or op.namespace == "functional_rl":
        return False
    # Attention, recurrent and RReLU operators carry the tag even with their noise switched off.
    given = {a.name: a.default_value for a in op._schema.arguments}
    given.update(zip(list(given), args, strict=False), **kwargs)
    return not any(given.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))


class _RefusingGenerators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if draws_numbers(func, args, kwargs or {}):
            raise InputError(f"{func}: {GENERATOR_ADVICE}")
        return func(*args, **kwargs or {})


def refusing_generators() -> contextlib.AbstractContextManager[object]:
    """Raise, inside the block, at any operator that would draw from a generator."""
    return _RefusingGenerators()  # type: ignore[no-untyped-call, unused-ignore]


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its destination, in one GPU launch for each dtype."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source in zip(destinations, sources, strict=True):
        group = groups.setdefault(source.dtype, ([], []))
        group[0].append(destination)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


@contextlib.contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Make vmap raise where it would otherwise loop over members."""
    previous = torch._C._functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined, unused-ignore]
    torch._C._functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined, unused-ignore]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(previous)  # type: ignore[attr-defined, unused-ignore]


def drop_dtype_checks(module: fx.GraphModule) -> None:
    """Remove the check that `torch.export` puts before each cast, and all that the outputs do not need."""
    check = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=check):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def graph_assert(condition: object, message: str) -> None:
    """An `assert` that an fx graph records."""
    torch._assert(condition, message)  # type: ignore[no-untyped-call, unused-ignore]
