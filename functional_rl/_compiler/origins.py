"""Tells whose code a file holds: the user's, an installed package's, or a library's that we know."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path

import numpy as np
import torch

STANDARD, OURS = "the standard library", "functional_rl"
# These keep no user's settings in their globals, and reading their code would take long.
KNOWN_LIBRARIES = frozenset(
    {STANDARD, OURS, "torch", "numpy", "gymnasium", "optree", "torchopt", "scipy", "pandas", "sympy"}
)
# These may be imported from a checkout.
_PACKAGE_FOLDERS = {
    f"{Path(file).parent}{os.sep}": name
    for name, file in [
        ("torch", torch.__file__),
        ("numpy", np.__file__),
        (OURS, str(sys.modules[OURS].__file__)),
    ]
}
_INSTALL_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        *map(sysconfig.get_path, ("purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
_STANDARD_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, "<frozen")


def is_users(file: str | None) -> bool:
    """Whether a source file is neither Python's, nor ours, nor that of an installed package."""
    return file is not None and package_of(file) is None


@functools.cache
def package_of(file: str) -> str | None:
    """The installed package that holds a source file, or None for the user's own files."""
    for folder, name in _PACKAGE_FOLDERS.items():
        if file.startswith(folder):
            return name
    for folder in _INSTALL_FOLDERS:
        if file.startswith(folder):
            return file.removeprefix(folder).partition(os.sep)[0].removesuffix(".py")
    return STANDARD if file.startswith(_STANDARD_FOLDERS) else None


def package_of_class(kind: type) -> str | None:
    if kind.__module__ in sys.builtin_module_names:
        return STANDARD
    return package_of(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<interactive>")
