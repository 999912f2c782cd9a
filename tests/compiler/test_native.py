"""Which kernels are built and when, and how a kernel's errors reach Python."""

import multiprocessing
import os
import threading
import uuid

import pytest
import torch

import functional_rl as frl
from functional_rl._compiler.cpu import libraries, native, tape, toolchain


@pytest.fixture
def kernel():
    return native.kernel(f"KERNEL {{ return 7; }}  // {uuid.uuid4()}")


def failing_first(monkeypatch, kernel, *errors):
    pending, built = list(errors), libraries.built

    def flaky(tools, sources):
        if pending and kernel.name in sources:
            raise pending.pop()
        return built(tools, sources)

    monkeypatch.setattr(libraries, "built", flaky)


def runs(kernel):
    return tape._KERNEL(native.addresses([kernel])[kernel])(0, 0, 1) == 7


def test_a_failed_build_is_tried_again_at_the_next_call(kernel, monkeypatch):
    failing_first(monkeypatch, kernel, frl.InputError("full"))
    with pytest.raises(frl.InputError, match="full"):
        runs(kernel)
    assert runs(kernel)


def test_a_build_that_a_signal_stopped_is_tried_again_at_once(kernel, monkeypatch):
    failing_first(monkeypatch, kernel, toolchain.KilledError())
    assert runs(kernel)


def test_a_forked_process_does_not_wait_for_this_ones_build(kernel, monkeypatch):
    never, built, parent = threading.Event(), libraries.built, os.getpid()
    monkeypatch.setattr(
        libraries, "built", lambda *args: (os.getpid() == parent and never.wait(60)) or built(*args)
    )
    native.start([kernel])
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not runs(kernel)))
    child.start()
    child.join(50)
    never.set()
    assert child.exitcode == 0


@pytest.fixture
def built(tmp_path, monkeypatch):
    """Gives the sources that have been built since it was last asked, as if each time in a new process."""
    sources, usual = [], libraries.built
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        libraries, "built", lambda tools, new: sources.extend(new.values()) or usual(tools, new)
    )

    def since():
        for build in list(native._builds.values()):
            build.exception()
        monkeypatch.setattr(native, "_addresses", {})
        monkeypatch.setattr(native, "_builds", {})
        new, sources[:] = sources[:], []
        return new

    since()
    return since


def test_an_edit_builds_only_the_kernels_that_changed(built):
    def gradient(loss, scale):
        def total(weight, x):
            return loss((x @ weight).softmax(1).roll(1, 0) * scale).sum(0).amax()

        x = torch.arange(361.0).view(19, 19).cos()
        torch.testing.assert_close(frl.jit(torch.func.grad(total))(x, x), torch.func.grad(total)(x, x))
        return built()

    first = gradient(torch.sin, 0.5)
    assert gradient(torch.sin, 0.5) == gradient(torch.sin, 0.25) == []
    edited = gradient(torch.exp, 0.5)
    assert 0 < len(edited) < len(first) / 2 and not {*edited} & {*first}


@pytest.mark.parametrize(
    ("name", "env", "more"), [("td3", "frl/Pendulum-v1", {}), ("dqn", "CartPole-v1", {"prioritized": True})]
)
def test_other_steps_and_seeds_compile_nothing(built, compiles, tmp_path, use_threads, name, env, more):
    use_threads(2)
    counts = []
    for steps, seeds in [(20, 2), (90, 2), (40, 5)]:
        options = {"warmup": 8, "batch_size": 4, "eval_episodes": 1, "quiet": True, **more}
        frl.train(
            frl.Recipe(name, {"hidden": [4]}),
            env,
            out=tmp_path / str(steps),
            steps=steps,
            seeds=seeds,
            **options,
        )
        counts.append((len(built()), len(compiles)))
    assert min(counts[0]) > 0 and counts[1:] == [(0, counts[0][1])] * 2


@pytest.mark.parametrize("threads", [1, 3])
def test_a_bad_index_or_divisor_on_any_thread_raises(threads, use_threads):
    def fn(table, rows, columns, places, divisors):
        scattered = torch.zeros(9, 4096).scatter(0, places.expand(1, 4096), 1.0)
        picked = table.gather(1, columns.expand(9, 1)).sum()
        return table[rows] * 2, table.index_select(0, rows[0]).sum(), scattered, picked, rows // divisors

    use_threads(threads)
    good = [torch.ones(9, 64), torch.full((2, 4096), 8), torch.tensor([[63]]), torch.tensor([[8]])]
    good, compiled = [*good, torch.ones(2, 4096, dtype=torch.int64)], frl.jit(fn)
    for position, value in [(1, 9), (1, -10), (2, 64), (2, -1), (3, 9), (3, -1), (4, 0)]:
        bad = [x.clone() for x in good]
        bad[position].view(-1)[-1] = value
        with pytest.raises(RuntimeError, match=r"index out of bounds|ZeroDivisionError"):
            compiled(*bad)
    torch.testing.assert_close(compiled(*good), fn(*good))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[:1][i],
        lambda x, i: x[0].expand(1, 3)[i],
        lambda x, i: x[0].expand(1, 3).gather(0, i.expand(1, 3)),
        lambda x, i: x[:1].index_put((i,), x[1]),
        lambda x, i: torch.zeros(1)[i],
        lambda x, i: torch.arange(1)[i],
        lambda x, i: torch.nn.functional.embedding(i, x[:1]),
    ],
)
def test_an_index_is_checked_even_where_it_could_not_matter(fn):
    x, compiled = torch.arange(6.0).view(2, 3), frl.jit(fn)
    assert torch.equal(compiled(x, torch.tensor([0])), fn(x, torch.tensor([0])))
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(x, torch.tensor([1]))
