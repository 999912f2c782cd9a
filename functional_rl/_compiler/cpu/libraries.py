"""Shared libraries of kernels in the cache, and the list that says which of them has each kernel."""

import ctypes
import functools
import hashlib
from collections.abc import Iterable, Mapping
from importlib import resources

from functional_rl._base.errors import InputError
from functional_rl._compiler import cache
from functional_rl._compiler.cpu import toolchain


@functools.cache
def packaged(name: str) -> str:
    """The text of a file in `cpp/`."""
    return resources.files(__package__).joinpath("cpp", name).read_text("utf-8")


def prelude() -> str:
    return packaged("prelude.h") + packaged("functions.h")


def joined(sources: Mapping[str, str]) -> str:
    """One file that defines each kernel under its name."""
    lines = [line for source in sources.values() for line in source.splitlines()]
    pieces = [*(line for line in lines if line.startswith("#include")), prelude()]
    for name, source in sources.items():
        own = (line for line in source.splitlines() if not line.startswith("#include"))
        pieces += [f"#define KERNEL_NAME {name}", f"namespace in_{name} {{", *own, "}", "#undef KERNEL_NAME"]
    return "\n".join(pieces) + "\n"


def built(tools: toolchain.Toolchain, sources: Mapping[str, str]) -> dict[str, int]:
    """The addresses of the kernels. They share a build, since starting one takes longer than most kernels."""
    key = hashlib.sha256(" ".join(sources).encode()).hexdigest()[:16]
    with cache.entry(key) as folder:
        code, library = folder / "kernels.cpp", folder / "kernels.so"
        if not library.exists():
            code.write_text(joined(sources), "utf-8")
            toolchain.build(tools, code, library)
        cache.note(dict.fromkeys(sources, key))
        return _addresses(str(library), sources)


def found(names: Iterable[str]) -> dict[str, int]:
    """The addresses of those kernels that some intact library has."""
    keys = cache.noted(names)
    addresses: dict[str, int] = {}
    for key in dict.fromkeys(keys.values()):
        with cache.entry(key) as folder:
            if (library := folder / "kernels.so").exists():
                addresses |= _addresses(str(library), [name for name, own in keys.items() if own == key])
    return addresses


def _addresses(path: str, names: Iterable[str]) -> dict[str, int]:
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise InputError(
            f"jit cannot load what it compiled ({error}). Point CXX at a compiler for this machine and "
            f"TORCHINDUCTOR_CACHE_DIR at a disk that allows programs, {toolchain.NO_JIT}"
        ) from None
    return {x: ctypes.cast(library[x], ctypes.c_void_p).value or 0 for x in names if hasattr(library, x)}
