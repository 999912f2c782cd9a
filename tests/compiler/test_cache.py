"""The disk cache and the C++ compiler, when they are damaged, full, foreign or missing."""

import errno
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import functional_rl as frl
from functional_rl._compiler import cache, cache_folder
from functional_rl._compiler.cpu import libraries, native, tape, toolchain

SEVEN = {"seven": "KERNEL { return 7; }"}
X = torch.tensor([1.0, 2.0])


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "a cache"))
    return cache.root()


def wrapped_compiler(folder, script):
    """A toolchain whose compiler runs the script first."""
    tools, path = toolchain.current(), folder / "c++"
    path.write_text(f'#!/bin/sh\n{script}\nexec {tools.command[0]} "$@"\n')
    path.chmod(0o755)
    return tools._replace(command=(str(path), *tools.command[1:]))


def seven(tools):
    addresses = libraries.found(SEVEN) or libraries.built(tools, SEVEN)
    return tape._KERNEL(addresses["seven"])(0, 0, 1)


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
        assert seven(tools) == 7
    [library] = empty_cache.glob("*/kernels.so")
    whole = library.read_bytes()
    DAMAGE[damage](library.with_name(name))
    assert seven(tools) == 7
    assert library.read_bytes() == whole and (tmp_path / "builds").read_text() == "\n\n"


def test_a_new_process_mends_every_damaged_file(empty_cache):
    script = "import torch, functional_rl as frl; print(frl.jit(lambda x: x + 70)(torch.ones(())).item())"
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert (done.stdout, done.stderr) == ("71.0\n", "")
        for path in filter(Path.is_file, empty_cache.rglob("*")):
            DAMAGE["cut in half"](path)


def test_code_for_another_processor_or_torch_is_not_served(empty_cache, monkeypatch):
    here, elsewhere = native.kernel("KERNEL {}"), toolchain.current()._replace(target="another")
    libraries.built(toolchain.current(), SEVEN)
    assert libraries.found(SEVEN)
    monkeypatch.setattr(torch.version, "git_version", "another")
    monkeypatch.setattr(toolchain, "current", lambda: elsewhere)
    assert not libraries.found(SEVEN) and native.kernel("KERNEL {}").name != here.name


def test_the_digest_follows_any_edit_to_the_package(tmp_path, monkeypatch):
    copy = shutil.copytree(frl.__path__[0], tmp_path / "copy")
    monkeypatch.setattr(cache, "__file__", str(copy / "_compiler" / "cache.py"))
    digests = [cache.package_digest.__wrapped__()]
    for name in (
        "_compiler/inductor.py",
        "_compiler/cpu/cpp/matmul.cpp",
        "_compiler/cpu/cpp/prelude.h",
        "_base/threefry.py",
    ):
        (copy / name).write_text((copy / name).read_text() + "\n")
        digests.append(cache.package_digest.__wrapped__())
    assert len(set(digests)) == 5


def test_the_target_is_what_the_compiler_takes_native_to_mean(tmp_path):
    # One path and one set of flags, as on two nodes of a cluster.
    compiler = wrapped_compiler(tmp_path, "").command[0]
    here = toolchain.described(compiler)
    wrapped_compiler(tmp_path, 'set -- "$@" -D__another_extension__')
    there = toolchain.described(compiler)
    assert here.command == there.command and here.target != there.target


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
        ('set -- "$@" -Dreturn=@', "failed: .*error.*CXX"),
    ],
)
def test_a_compiler_that_fails_gets_one_line_with_the_remedy(empty_cache, tmp_path, script, message):
    with pytest.raises(frl.InputError, match=f"{message}.*--no-jit") as raised:
        seven(wrapped_compiler(tmp_path, script))
    assert "\n" not in str(raised.value)
    assert seven(wrapped_compiler(tmp_path, "")) == 7


def test_only_the_player_includes_headers_and_only_the_systems():
    folder = Path(toolchain.__file__).with_name("cpp")
    included = {x.name: re.findall("#include <(.*)>", x.read_text()) for x in folder.iterdir()}
    assert included.pop("tape.cpp") == ["pthread.h", "sched.h", "signal.h", "stdlib.h", "time.h"]
    assert len(included) > 5 and not any(included.values())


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


def test_the_entries_unused_for_longest_go_when_the_cache_is_full(empty_cache, monkeypatch):
    def used(key):
        with cache.entry(key) as folder:
            was_there = (folder / "code").exists()
            (folder / "code").write_bytes(bytes(40_000))
            cache.note({f"in-{key}": key})
        return was_there

    monkeypatch.setattr(cache, "MOST_BYTES", 500_000)
    for number in range(40):
        used(str(number))
        assert used("dear") == (number > 0)
        assert sum(x.stat().st_size for x in empty_cache.rglob("*")) <= cache.MOST_BYTES
    assert cache.noted(["in-dear", "in-0", "in-39"]) == {"in-dear": "dear", "in-39": "39"}
    assert used("39") and not used("0") and len(list(empty_cache.glob("*.lock"))) < 15


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    return tmp_path / "own" / "functional_rl"


def test_the_cache_is_the_users_own_even_after_torch_has_named_a_shared_one(home, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    assert cache.root() == home and home.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    assert cache.root() == home


def _given_away(path):
    if os.getuid():
        pytest.skip("only root can give a folder away")
    os.chown(path, 65534, 65534)


def _shared_with_a_group(path):
    if os.getuid():
        pytest.skip("only root can give a folder to any group")
    os.chown(path, 0, 65534)
    path.chmod(0o770)


@pytest.mark.parametrize("level", [".", "..", "../.."])
@pytest.mark.parametrize("open_up", [lambda path: path.chmod(0o777), _given_away, _shared_with_a_group])
def test_nothing_is_loaded_from_a_folder_that_another_user_can_change(
    home, tmp_path, monkeypatch, level, open_up
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "scratch" / "cache"))
    asked = cache.root()
    libraries.built(toolchain.current(), SEVEN)
    assert asked == tmp_path / "scratch" / "cache" / "functional_rl" and libraries.found(SEVEN)
    open_up((asked / level).resolve())
    with pytest.warns(UserWarning, match="another user can write"):
        assert cache.root() == home and not libraries.found(SEVEN)


def test_a_sticky_folder_may_lead_to_the_cache_but_not_be_it(home):
    assert cache.root() == home
    home.parent.chmod(0o1777)
    assert cache.root() == home
    home.chmod(0o1777)
    with pytest.warns(UserWarning, match="another user can write"):
        assert cache.root() == cache_folder._temporary() != home


def test_without_a_cache_folder_a_process_keeps_its_code_to_itself(home):
    home.parent.touch()
    with pytest.warns(UserWarning, match="for later runs"):
        assert seven(toolchain.current()) == 7 and cache.root().stat().st_mode & 0o777 == 0o700
