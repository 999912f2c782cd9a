"""Every kind of run is the same loop: compiled, it survives a kill, and it refuses the same inputs alike."""

import functools
import multiprocessing
import os
import re
import signal
from typing import NamedTuple

import pytest
import torch

import functional_rl as frl
from functional_rl.core.assumptions import Assumptions
from tests.run.rooms import Latest, Newest, Rooms, pure_rooms, recorded, walker
from tests.run.toys import at_step, results, rows, train


class Kind(NamedTuple):
    in_python: list[str]
    options: dict = {}  # noqa: RUF012
    learns_from: str = "replay"
    env: object = Rooms


KINDS = {
    "pure": Kind([], {"n_step": 2, "prioritized": True}, env=pure_rooms),
    "pure rollouts": Kind([], {}, "rollouts", pure_rooms),
    "host": Kind(["simulate"]),
    "host rollouts": Kind(["simulate"], {}, "rollouts"),
    "images": Kind(["simulate", "store"], env=functools.partial(Rooms, image=True)),
    "hindsight": Kind(["simulate", "store", "sample"], {"her": True}),
    "own subclass": Kind(["simulate", "store"], {"replay": Newest}),
    "own replay": Kind(["simulate", "store", "sample"], {"replay": Latest}),
    "overlap": Kind(["simulate"], {"overlap": 2, "prioritized": True}),
    "overlap with own replay": Kind(["simulate", "store", "sample"], {"overlap": 2, "replay": Latest}),
    "offline": Kind([], {"n_step": 2}, "dataset", None),
}
ONLINE = [name for name, kind in KINDS.items() if kind.env]


def parts(name, fault="none", **changes):
    kind = KINDS[name]
    env = kind.env and (kind.env(fault) if kind.env is pure_rooms else functools.partial(kind.env, fault))
    data = {} if env else {"dataset": recorded(fault)}
    return {"agent": walker(kind.learns_from, **changes), "env": env, **data}


def run(name, out, fault="none", quiet=True, **changes):
    return train(out, **parts(name, fault, **changes), jit=True, quiet=quiet, **KINDS[name].options)


def killed(name, out, threads):
    torch.set_num_threads(threads)
    with at_step(17, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        run(name, out)


@pytest.mark.parametrize("name", KINDS)
def test_a_killed_run_resumes_byte_for_byte(tmp_path, capsys, name):
    kind = KINDS[name]
    assert run(name, tmp_path / "whole", quiet=False).state.step.min() > 4
    said = " ".join("".join(capsys.readouterr()).split())
    assert re.findall(r"(\w+), because", said) == kind.in_python

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["functional_rl.cli.train", "pytest"])
    process = context.Process(target=killed, args=(name, tmp_path / "cut", torch.get_num_threads()))
    process.start()
    process.join(300)
    assert process.exitcode == -signal.SIGKILL
    assert results(tmp_path / "cut") != results(tmp_path / "whole")
    frl.resume(tmp_path / "cut", **parts(name), replay=kind.options.get("replay"), quiet=True)
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
    if kind.env:
        # An episode costs 1 + 2 + 3 + 4 + 5.
        assert {row["episode_cost"] for row in rows(tmp_path / "cut" / "metrics.csv")} == {"15"}
        assert {float(row["cost"]) for row in rows(tmp_path / "cut" / "eval.csv")} == {15}


@pytest.mark.parametrize("name", ONLINE)
def test_an_empty_mask_is_refused_alike(tmp_path, name):
    with pytest.raises(frl.InputError, match="the action mask of member 0 allowed no action at step 4"):
        run(name, tmp_path, "mask")


@pytest.mark.parametrize("name", ONLINE)
def test_an_observation_outside_its_space_is_refused_alike(tmp_path, name):
    with pytest.raises(frl.InputError, match=r"an observation with 7, outside its space Discrete\(3\)"):
        run(name, tmp_path, "outside")


@pytest.mark.parametrize("name", KINDS)
def test_a_reward_beyond_the_assumed_range_is_refused_alike(tmp_path, name):
    with pytest.raises(frl.InputError, match=r"a reward of -5\.\d+ lies beyond the critic's atoms"):
        run(name, tmp_path, "reward", assumes=Assumptions((-1.0, 1.0)))


@pytest.mark.parametrize("name", KINDS)
def test_an_update_that_changes_its_state_is_refused_alike_before_anything_is_written(tmp_path, name):
    with pytest.raises(frl.InputError, match=r"step' went from \(torch.int64, \[\d\]\) to \(torch.float32"):
        run(name, tmp_path, train_step=lambda state, batch: state._replace(step=state.step + 0.5))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", KINDS)
def test_a_signal_that_nothing_gives_is_refused_by_name(tmp_path, name):
    with pytest.raises(frl.InputError, match="'risk'"):
        run(name, tmp_path, signals=("risk",))
