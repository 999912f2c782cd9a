"""The same programs through another compiler, with vectors of other widths, and on an emulated Arm."""

import platform
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._compiler.cpu import libraries, native, tape, toolchain
from functional_rl._scan.trees import by_member

ARM = "aarch64-linux-gnu-g++"
# Reads the tape's tensors, plays it on two threads, and writes them back.
MAIN = """
#include <stdio.h>
int main() {{
    const int64 words[] = {{{words}}}, sizes[] = {{{sizes}}};
    int64 pointers[{count}];
    for (int i = 0; i < {count}; i++)
        fread((void*)(pointers[i] = (int64)malloc(sizes[i])), 1, sizes[i], stdin);
    const int64 play[] = {{(int64)words, {header}, (int64)pointers, (int64)pointers}};
    const int64 sequence[] = {{(int64)play, 1}}, arguments[] = {{(int64)sequence, 1, 1, 0}};
    const int failure = {player}(arguments, 0, 2);
    for (int i = 0; i < {count}; i++) fwrite((void*)pointers[i], 1, sizes[i], stdout);
    return failure;
}}
"""


def normal(*shape):
    return frl.random.normal(frl.key(sum(shape)), shape) / 4


def everything(layers, x, image, key):
    """Each packaged kernel, and each kind of loop."""

    def loss(layers, x):
        hidden = (x @ layers[0] + layers[1]).relu()
        return ((hidden @ layers[2]).tanh() @ layers[2].T).log_softmax(1)[:, 0].sum()

    def member(layers, x, key):
        noise = frl.random.normal(key, x.shape)
        rows = frl.random.integers(key, (19,), 0, 19)
        y = x + noise
        others = y.sort(1).values.cumsum(0), y.erf() + y.sin(), y.half().float(), y.bfloat16().float().sign()
        others += (
            y.index_put((rows,), y, accumulate=True).amax(0),
            y.T.double() @ y.double(),
            frl.random.permutation(key, 600),
        )
        return torch.func.grad(loss)(layers, y), others

    return by_member(torch.vmap(member), layers, x, key), torch.conv2d(image, image[:, :, :3, :3], padding=1)


INPUTS = (
    [normal(2, 5, 64), normal(2, 64), normal(2, 64, 35)],
    normal(2, 19, 5),
    normal(3, 4, 9, 9),
    frl.split(frl.key(0), 2),
)


def check(compiled):
    # Half precision may round the other way.
    assert_close(compiled(*INPUTS), everything(*INPUTS), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("compiler", ["clang++", "g++ -march=x86-64", "clang++ -march=x86-64"])
@pytest.mark.slow_unless(r"^clang\+\+$|^g")
def test_another_compiler_or_an_old_processor(monkeypatch, compiler):
    if not shutil.which(compiler.split()[0]) or ("x86" in compiler and platform.machine() != "x86_64"):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    check(frl.jit(everything))


def test_vectors_of_sixteen_on_any_processor(monkeypatch):
    tools, prelude = toolchain.current()._replace(lanes=16), libraries.prelude()
    monkeypatch.setattr(toolchain, "current", lambda: tools)
    monkeypatch.setattr(
        libraries, "prelude", lambda: re.sub(r"(#define VECTOR_BYTES) \d+", r"\1 64", prelude)
    )
    check(frl.jit(everything))


@pytest.mark.skipif(not (shutil.which(ARM) and shutil.which("qemu-aarch64")), reason=f"needs {ARM} and qemu")
def test_a_tape_built_for_arm_runs_under_qemu(monkeypatch, tmp_path):
    def emulated(played, *inputs):
        outputs = [torch.empty(shape, dtype=dtype) for shape, _, dtype in played.outputs]
        tensors = [x.contiguous().view(-1).view(torch.uint8) for x in (*inputs, *outputs)]
        main = MAIN.format(
            words=", ".join(
                f"(int64){x % 2**64}ULL" if isinstance(x, int) else f"(int64){x.name}" for x in played.words
            ),
            sizes=", ".join(str(len(x)) for x in tensors),
            count=len(tensors),
            header=", ".join(map(str, played.sizes)),
            player=played.player.name,
        )
        declared = "".join(f'extern "C" int {x.name}(const int64*, int64, int64);\n' for x in played.kernels)
        (source := tmp_path / "all.cpp").write_text(libraries.joined(dict(played.kernels)) + declared + main)
        toolchain.build(tools, source, tmp_path / "all", "-static")
        given = torch.cat(tensors).numpy().tobytes()
        done = subprocess.run(
            ["qemu-aarch64", tmp_path / "all"], input=given, capture_output=True, check=True
        )
        after = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8).split(list(map(len, tensors)))
        for x, new in zip(tensors[len(inputs) :], after[len(inputs) :], strict=True):
            x.copy_(new)
        return outputs

    tools = toolchain.described(ARM)
    monkeypatch.setattr(toolchain, "current", lambda: tools)
    monkeypatch.setattr(native, "start", lambda kernels: None)
    monkeypatch.setattr(tape.Tape, "__call__", emulated)
    check(frl.jit(everything))
    assert tools.lanes == 4 and struct.unpack_from("<H", Path(tmp_path / "all").read_bytes(), 18) == (183,)
