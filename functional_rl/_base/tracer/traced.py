"""`Traced`: what a traced function gets in place of a tensor."""

from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor

from functional_rl._base.errors import InputError

UNREADABLE = (
    "jit cannot read a tensor's values in Python (if, .item(), a boolean mask, x[i] for one number i); "
    "use torch.where, or x[i[None]][0]"
)
LEAK = (
    "a tensor that was made inside the body of a scan, the update of a Cycle or another trace is used after "
    "it. jit runs that Python once for all steps, so return the tensor in the carry or as a y"
)


class Traced(Tensor):
    """The value of a `node`. Its example, `node.meta["val"]`, is a meta tensor that its views share."""

    node: fx.Node
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    @staticmethod
    def __new__(cls: Any, node: fx.Node, device: torch.device) -> "Traced":
        x = node.meta["val"]
        self: Traced = Tensor._make_wrapper_subclass(  # type: ignore[assignment, unused-ignore]
            cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device=device
        )
        if x.is_conj() or x.is_neg():
            torch._C._set_conj(self, x.is_conj())
            torch._C._set_neg(self, x.is_neg())
        self.node = node
        return self

    def become(self, node: fx.Node) -> None:
        """Take on another node with its shape, as `unsqueeze_` does."""
        self.node, x = node, node.meta["val"]
        other = Traced(node, self.device)
        # Only sizes change, which the CPU's kernel does for any device without touching it.
        layout = other.untyped_storage(), x.storage_offset(), x.shape, x.stride()
        with torch._C._DisableTorchDispatch():
            torch.ops.aten.set_.source_Storage_storage_offset._op_dk(torch._C.DispatchKey.CPU, self, *layout)

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> NoReturn:  # type: ignore[override, unused-ignore]
        raise InputError(LEAK)

    def __repr__(self) -> str:  # type: ignore[override, unused-ignore]
        return f"Traced(shape={list(self.shape)}, dtype={self.dtype})"

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else repr(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __dlpack__(self, **options: object) -> NoReturn:  # type: ignore[override, unused-ignore]
        raise InputError(UNREADABLE)

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()


# Messages that name a type should say the same with and without jit.
Traced.__name__ = "Tensor"


def has_values(x: object) -> bool:
    """Whether `x` is a real tensor, and not one that stands in for another under a trace or a transform."""
    return (
        isinstance(x, Tensor)
        and not isinstance(x, Traced | FakeTensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    )
