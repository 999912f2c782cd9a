"""The disk cache and the C++ compiler, when they are damaged, full, foreign or missing."""

import errno
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import functional_rl as frl
from functional_rl._compiler import cache, inductor
from functional_rl._compiler.cpu import toolchain

SEVEN = 'extern "C" int number() { return 7; }'
X = torch.tensor([1.0, 2.0])


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "a cache"))
    return cache.root()


def wrapped_compiler(folder, script):
    """A toolchain whose compiler runs the script first."""
    tools, path = toolchain.current(), folder / "c++"
    path.write_text(f'#!/bin/sh\n{script}\nexec {tools.command.compiler} "$@"\n')
    path.chmod(0o755)
    return tools._replace(command=tools.command._replace(compiler=str(path)))


def rewritten(path, edit):
    """As a new file, since this process may have the old one mapped."""
    old = path.read_bytes()
    path.unlink()
    path.write_bytes(edit(old))


DAMAGE = {
    "cut in half": lambda path: rewritten(path, lambda old: old[: len(old) // 2]),
    "emptied": lambda path: rewritten(path, lambda old: b""),
    "one byte changed": lambda path: rewritten(path, lambda old: old[:-1] + bytes([old[-1] ^ 1])),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("name", ["kernels.so", "checksums"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_library_is_built_once_and_again_if_it_is_damaged(empty_cache, tmp_path, damage, name):
    tools = wrapped_compiler(tmp_path, f"echo >> {tmp_path}/builds")
    for _ in range(2):
        assert toolchain.load(tools, SEVEN).number() == 7
    [library] = empty_cache.glob("*/kernels.so")
    whole = library.read_bytes()
    DAMAGE[damage](library.with_name(name))
    assert toolchain.load(tools, SEVEN).number() == 7
    assert library.read_bytes() == whole and (tmp_path / "builds").read_text() == "\n\n"


@pytest.mark.inductor
@pytest.mark.slow
def test_a_new_process_mends_every_damaged_file_of_a_graph(tmp_path):
    number = int.from_bytes(os.urandom(2))
    script = (
        f"import torch, functional_rl as frl; print(frl.jit(lambda x: x + {number})(torch.ones(())).item())"
    )
    before = set(cache.root().iterdir())
    assert frl.jit(lambda x: x + number)(torch.ones(())) == number + 1
    new = [x for x in set(cache.root().iterdir()) - before if x.is_dir()]
    own = [
        x for x in new if any(f"{number}.0" in f.read_text() for f in [*x.rglob("*.py"), *x.rglob("*.cpp")])
    ]
    for path in (path for folder in own for path in cache._files(folder)):
        DAMAGE["cut in half"](path)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert len(own) == 2 and done.stdout == f"{number + 1}.0\n" and "Traceback" not in done.stderr


@pytest.mark.inductor
@pytest.mark.parametrize("other", ["package", "processor", "torch"])
def test_code_of_another_origin_is_not_served(monkeypatch, other):
    folders = []

    def note_the_folder(*args):
        folders.append(inductor.cache_folder())
        raise KeyError

    def compile_once():
        with pytest.raises(KeyError):
            frl.jit(torch.exp)(X)

    monkeypatch.setattr(inductor, "compile_graph", note_the_folder)
    monkeypatch.setattr("functional_rl._compiler.program.get_ready", lambda device: None)
    compile_once()
    compile_once()
    elsewhere = toolchain.current()._replace(target="another")
    changes = {
        "package": (cache, "package_digest", lambda: "another"),
        "processor": (toolchain, "current", lambda: elsewhere),
        "torch": (torch.version, "git_version", "another"),
    }
    monkeypatch.setattr(*changes[other])
    compile_once()
    assert folders[0] == folders[1] != folders[2]


def test_the_digest_follows_any_edit_to_the_package(tmp_path, monkeypatch):
    copy = shutil.copytree(frl.__path__[0], tmp_path / "copy")
    monkeypatch.setattr(cache, "__file__", str(copy / "_compiler" / "cache.py"))
    digests = [cache.package_digest.__wrapped__()]
    for name in ("_compiler/inductor.py", "_compiler/cpu/matmul.cpp", "_threefry.py"):
        (copy / name).write_text((copy / name).read_text() + "\n")
        digests.append(cache.package_digest.__wrapped__())
    assert len(set(digests)) == 4


def test_the_target_is_what_the_compiler_takes_native_to_mean(tmp_path):
    # One path and one set of flags, as on two nodes of a cluster.
    command = wrapped_compiler(tmp_path, "").command
    here = toolchain._identified.__wrapped__(command)
    wrapped_compiler(tmp_path, 'set -- "$@" -D__another_extension__')
    there = toolchain._identified.__wrapped__(command)
    assert here.command == there.command and here.target != there.target


def test_sleef_is_linked_where_torch_keeps_it_apart(tmp_path):
    (tmp_path / "libsleef.so.3").touch()
    command = inductor.cpp_command()._replace(link_flags=(f"-L{tmp_path}",))
    assert toolchain._identified(command).command.link_flags[-1] == str(tmp_path / "libsleef.so.3")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("kill -KILL $$", "was killed.*memory"),
        ("kill -TERM $$", "was killed"),
        ("echo 'g++: fatal error: Killed signal terminated program cc1plus' >&2; exit 1", "was killed"),
        (
            "echo 'fatal error: closing: No space left on device' >&2; exit 1",
            "No space.*TORCHINDUCTOR_CACHE_DIR",
        ),
        ('set -- "$@" -nostdinc', r"lacks OpenMP \(omp.h\)"),
        ('set -- "$@" -Dreturn=@', "failed: .*error.*CXX"),
    ],
)
def test_a_compiler_that_fails_gets_one_line_with_the_remedy(empty_cache, tmp_path, script, message):
    with pytest.raises(frl.InputError, match=f"{message}.*--no-jit") as raised:
        toolchain.load(wrapped_compiler(tmp_path, script), "#include <omp.h>\n" + SEVEN)
    assert "\n" not in str(raised.value)
    assert toolchain.load(wrapped_compiler(tmp_path, ""), "#include <omp.h>\n" + SEVEN).number() == 7


@pytest.mark.inductor
def test_kernels_need_no_header_of_pythons():
    command = inductor.cpp_command()
    flags = [x for x in command.flags if not (x.startswith("-I") and Path(x[2:], "Python.h").exists())]
    sources = [f'#include "{path}"' for path in Path(toolchain.__file__).parent.glob("t*.cpp")]
    listed = [command.compiler, *flags, "-M", "-x", "c++", "-"]
    done = subprocess.run(
        listed, input="\n".join([inductor.HEADER, *sources]), capture_output=True, text=True
    )
    assert done.returncode == 0 and "omp.h" in done.stdout and "Python.h" not in done.stdout


@pytest.mark.inductor
def test_a_cache_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(frl.InputError, match=r"cannot keep compiled code in .*file.*TORCHINDUCTOR_CACHE_DIR"):
        frl.jit(torch.exp)(X)


def test_a_full_cache_is_named_before_anything_is_written(empty_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=4096))
    with pytest.raises(frl.InputError, match="No space left"), cache.entry("key"):
        pytest.fail("the entry was given out")


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EDQUOT])
def test_a_write_that_fails_inside_inductor_is_named_and_leaves_no_entry(empty_cache, number):
    with (
        pytest.raises(frl.InputError, match=f"{os.strerror(number)}. Make room"),
        cache.entry("key") as folder,
    ):
        (folder / "half").touch()
        raise RuntimeError("Inductor's own error") from OSError(number, os.strerror(number))
    with cache.entry("key") as folder:
        assert not list(folder.iterdir())
