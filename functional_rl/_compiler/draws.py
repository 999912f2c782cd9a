"""Refuses a draw from NumPy, Python or the operating system, which a trace would freeze into a constant.

Each source is intercepted where it is drawn from, so that the error has the user's line, and another
thread's draws are told from the function's. A generator that the function seeds itself gives constants.
"""

import contextlib
import contextvars
import functools
import itertools
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from functional_rl._base.errors import InputError
from functional_rl._compiler import interception, origins
from functional_rl._compiler.guards.search import within_reach
from functional_rl.tree import T

_NUMPY, _PYTHON, _SYSTEM = "a NumPy generator", "a generator of Python's", "the operating system's entropy"
_UNSEEDED = "a NumPy generator that has no seed"
_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState)
_NUMPY_SOURCES = (*_NUMPY_GENERATORS, np.random.BitGenerator, np.random.SeedSequence)
_SYSTEM_FUNCTIONS = {name: getattr(os, name) for name in ("urandom", "getrandom") if hasattr(os, name)}
# Every other draw of a `random.Random` is made of these.
_PYTHON_METHODS = ("random", "getrandbits")
# Far enough for the parts of a nested space.
_HIDING_DEPTH = 6


class _Trace:
    def __init__(self) -> None:
        self.caller = interception.Caller()
        self.seeded: list[random.Random] = []
        # By the place of the call, the error for each of NumPy's generators that got no seed.
        self.unseeded: dict[object, InputError] = {}
        self.refusal: InputError | None = None


# Unset in other threads, and after the trace.
_current: contextvars.ContextVar[_Trace] = contextvars.ContextVar("draws")


@contextlib.contextmanager
def refusing(*roots: object) -> Iterator[None]:
    """Refuse this thread's draws inside the block. `roots` are the function and its Python arguments."""
    reached = list(within_reach(*roots).seen.values())
    sources = {id(x): x for x in [np.random.mtrand._rand, *_numpy_sources(reached)]}.values()
    progress = [_progress(x) for x in sources]
    trace = _Trace()
    with contextlib.ExitStack() as stack:
        stack.enter_context(interception.replacing(_replacements()))
        for generator in (x for x in sources if isinstance(x, _NUMPY_GENERATORS)):
            _set_lock(generator, refusing=True)
            stack.callback(_set_lock, generator, refusing=False)
        if any(map(_is_built_in_draw, reached)):
            stack.enter_context(_profiling())
        stack.callback(_current.reset, _current.set(trace))
        yield
    # The function may have caught a refusal.
    if error := trace.refusal or next(iter(trace.unseeded.values()), None):
        raise error
    if progress != [_progress(x) for x in sources]:
        raise _refusal(_NUMPY)


def _refusal(source: str) -> InputError:
    return InputError(
        f"jit needs a pure function, but this one draws from {source}, and every call would repeat that one "
        "draw; use frl.random, or draw outside and pass the numbers in"
    )


def _refuse(source: str, generator: object = None) -> None:
    trace = _current.get(None)
    if trace and not any(generator is x for x in trace.seeded) and trace.caller.is_the_function():
        trace.refusal = _refusal(source)
        raise trace.refusal


def _replacements() -> Iterator[tuple[object, str, object]]:
    for name, fn in _SYSTEM_FUNCTIONS.items():
        yield os, name, _refusing_function(fn, _SYSTEM)
    # `SystemRandom` and `secrets` draw from this.
    yield random, "_urandom", _refusing_function(_SYSTEM_FUNCTIONS["urandom"], _SYSTEM)
    for name in _PYTHON_METHODS:
        yield random, name, _refusing_function(getattr(random, name), _PYTHON)
        yield random.Random, name, _refusing_method(getattr(random.Random, name))
    yield random.Random, "seed", _noting_seeds(random.Random.seed)
    yield random.Random, "gauss_next", property(_get_spare_normal, _set_spare_normal)
    yield np.random.bit_generator, "randbits", _entropy_for_numpy


def _refusing_function(fn: Callable[..., T], source: str) -> Callable[..., T]:
    @functools.wraps(fn)
    def draw(*args: object, **kwargs: object) -> T:
        _refuse(source)
        return fn(*args, **kwargs)

    return draw


def _refusing_method(method: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(method)
    def draw(self: random.Random, *args: object) -> T:
        _refuse(_PYTHON, self)
        return method(self, *args)

    return draw


def _noting_seeds(method: Callable[..., None]) -> Callable[..., None]:
    def seed(self: random.Random, a: object = None, version: int = 2) -> None:
        if trace := _current.get(None):
            trace.seeded = [x for x in trace.seeded if x is not self] + ([] if a is None else [self])
        method(self, a, version)

    return seed


def _get_spare_normal(generator: random.Random) -> float | None:
    """`gauss` makes two numbers at once, so every second call draws nothing new."""
    if (spare := vars(generator).get("gauss_next")) is not None:
        _refuse(_PYTHON, generator)
    return spare


def _set_spare_normal(generator: random.Random, spare: float | None) -> None:
    vars(generator)["gauss_next"] = spare


def _is_built_in_draw(value: object) -> bool:
    return type(value) is types.BuiltinFunctionType and (
        value in _SYSTEM_FUNCTIONS.values()
        or (isinstance(value.__self__, random.Random) and value.__name__ in _PYTHON_METHODS)
    )


@contextlib.contextmanager
def _profiling() -> Iterator[None]:
    """After `from random import random`, only a profiler sees the call. It slows the trace, so it is rare."""

    def look(frame: types.FrameType, event: str, called: Any) -> None:
        if event == "c_call" and _is_built_in_draw(called) and not interception.is_the_compilers(frame):
            _refuse(_PYTHON if isinstance(called.__self__, random.Random) else _SYSTEM, called.__self__)

    usual: Any = sys.getprofile()
    sys.setprofile(look)
    try:
        yield
    finally:
        # cProfile's profiler is no function.
        getattr(usual, "enable", functools.partial(sys.setprofile, usual))()


def _numpy_sources(values: Iterable[Any], depth: int = _HIDING_DEPTH) -> Iterator[object]:
    """Those among `values`, and those that a library's object keeps to itself, as a space does."""
    held: dict[int, object] = {}
    for value in values:
        kind: Any = type(value)
        if issubclass(kind, _NUMPY_SOURCES):
            yield value
        elif depth < _HIDING_DEPTH and issubclass(kind, dict | list | tuple):
            held |= {id(x): x for x in (value.values() if isinstance(value, dict) else value)}
        elif _may_hide_a_generator(kind):
            held |= {id(x): x for x in getattr(value, "__dict__", {}).values()}
    if held and depth:
        yield from _numpy_sources(held.values(), depth - 1)


@functools.lru_cache(1024)
def _may_hide_a_generator(kind: type) -> bool:
    packages = set(map(origins.package_of_class, kind.__mro__))
    return not issubclass(kind, type) and bool(packages - {None, origins.STANDARD, origins.OURS, "torch"})


class _RefusingLock:
    """NumPy's generators cannot be patched, but each of their draws takes a lock."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        _refuse(_NUMPY)
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def _set_lock(generator: Any, *, refusing: bool) -> None:
    """Give the generator our lock, or its own again. Its constructor takes any, and keeps the stream."""
    bits = generator._bit_generator
    lock = _RefusingLock(bits.lock) if refusing else bits.lock
    is_legacy = isinstance(generator, np.random.RandomState)
    # An older NumPy's lock cannot be taken twice, as `set_state` would.
    with bits.lock if isinstance(bits.lock, type(threading.RLock())) else contextlib.nullcontext():
        state = generator.get_state(legacy=False) if is_legacy else {}
        constructor: Any = (np.random.RandomState if is_legacy else np.random.Generator).__init__
        constructor(generator, types.SimpleNamespace(capsule=bits.capsule, lock=lock))
        generator._bit_generator = bits
        # The constructor forgets the spare one of a pair of normal numbers.
        if state.get("has_gauss"):
            generator.set_state(state)


def _progress(source: object) -> object:
    """What shows the uses that take no generator's lock: spawning, and drawing from bare bits."""
    if isinstance(source, np.random.BitGenerator):
        return repr(source.state), _progress(source.seed_seq)
    if isinstance(source, np.random.Generator):
        return _progress(source.bit_generator.seed_seq)
    return getattr(source, "n_children_spawned", None)


class _Entropy(int):
    """A seed that NumPy took from the system. `RandomState(0)` takes one too, but drops it at once."""

    trace: _Trace
    place: object

    def __del__(self) -> None:
        if self.place == _place_of_call():
            self.trace.unseeded.pop(self.place, None)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def _place_of_call() -> object:
    frame = next(interception.callers(), None)
    return frame and (frame.f_code, frame.f_lasti)


def _entropy_for_numpy(count: int) -> int:
    number = int.from_bytes(_SYSTEM_FUNCTIONS["urandom"](-(-count // 8))) >> (-count % 8)
    trace = _current.get(None)
    if not trace or not trace.caller.is_the_function():
        return number
    frames = list(interception.callers())
    # A copy of a generator starts without a seed, and is then given the original's state.
    if frames[0].f_globals.get("__name__") == "numpy.random._pickle":
        return number
    entropy, traceback = _Entropy(number), None
    entropy.trace, entropy.place = trace, _place_of_call()
    for frame in itertools.takewhile(lambda frame: not interception.is_the_compilers(frame), frames):
        traceback = types.TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno)
    trace.unseeded[entropy.place] = _refusal(_UNSEEDED).with_traceback(traceback)
    return entropy
