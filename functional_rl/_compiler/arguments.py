"""What compiled code can be given: plain, contiguous tensors on one device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from functional_rl._base.errors import InputError

# A subclass may define these, and still compute as a tensor does.
_HARMLESS = {
    f"__{name}__"
    for name in ["module", "doc", "new", "init", "repr", "dict", "weakref", "deepcopy", "reduce_ex"]
} | {
    "__annotations__",
    "__firstlineno__",
    "__static_attributes__",
}


def require_plain(x: Tensor, role: str) -> None:
    """Refuse a tensor whose memory does not hold its numbers, or whose class changes what operators do."""
    own = (vars(kind) for kind in type(x).__mro__ if kind not in nn.Parameter.__mro__)
    if overridden := [
        name for names in own for name in names if name not in _HARMLESS and hasattr(Tensor, name)
    ]:
        kind = f"a {type(x).__name__}, which overrides {overridden[0]}"
    elif x.layout != torch.strided or x.is_nested or x.is_quantized:
        kind = "a sparse, nested or quantized one"
    elif x.is_conj() or x.is_neg() or (x.numel() and not x.is_meta and not x.data_ptr()):
        kind = "a lazy one, which .clone() makes plain"
    else:
        return
    raise InputError(f"jit works on plain tensors, but {role} {kind}")


def plain(x: Tensor) -> Tensor:
    """An argument as compiled code can read it."""
    if type(x) is Tensor and x.layout == torch.strided and not x.is_nested:
        x = x.resolve_conj().resolve_neg()
    require_plain(x, "it was given")
    return x.contiguous()


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The one device that all of the tensors are on."""
    devices = {x.device for x in tensors} or {torch.device("cpu")}
    if len(devices) > 1:
        raise InputError(f"jit needs all arguments on one device, got {sorted(map(str, devices))}")
    return devices.pop()
