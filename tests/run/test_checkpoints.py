"""What a checkpoint costs, and what happens when its folder or its disk is not as it should be."""

import dataclasses
import errno
import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import functional_rl as frl
from functional_rl import checkpoint
from tests.run.toys import Walk, at_step, columns, contents, results, stopped, toy, train

OPTIONS = {"n_step": 2, "prioritized": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(root / "whole", **OPTIONS)
    with stopped(14):
        train(root / "stopped", **OPTIONS)
    return root


@pytest.fixture
def out(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "run")


def resume(out, agent=None, **more):
    return frl.resume(out, agent or toy(), quiet=True, **more)


def check_refused(out, message, **more):
    before = contents(out)
    with pytest.raises(frl.InputError, match=message):
        resume(out, **more)
    assert contents(out) == before


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_checkpoint_writes_the_new_rows_only(tmp_path, monkeypatch):
    written, write = [0], checkpoint.write_atomically

    def counted(path, content):
        written[-1] += len(content) * (path.suffix == ".safetensors")
        written.extend([0] * (path.name == "manifest.json"))
        write(path, content)

    monkeypatch.setattr(checkpoint, "write_atomically", counted)
    train(
        tmp_path,
        steps=2560,
        checkpoint_every=256,
        num_envs=64,
        utd=0.01,
        eval_every=9999,
        log_every=9999,
        **OPTIONS,
    )
    first, *later = written[1:-2]
    assert len(later) == 8 and first > 512 * 30
    assert max(later) < 1.3 * first


def test_files_of_overwritten_rows_are_removed(tmp_path):
    train(tmp_path, steps=60, replay_size=10, utd=0.1)
    kinds = sorted(path.stem.partition("-")[2] for path in (tmp_path / "checkpoint").glob("*.safetensors"))
    assert kinds == ["logs", "loop", "replay", "replay", "state"]


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"x" + path.read_bytes()[-3:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["manifest.json", "*-state.*", "*-loop.*", "*-replay.*", "*-changes.*"])
def test_a_damaged_file_is_named(out, pattern, damage):
    path = min((out / "checkpoint").glob(pattern))
    DAMAGE[damage](path)
    check_refused(out, f"damaged.*{path.name}|{path.name}.*damaged")


def test_a_run_whose_checkpoint_was_deleted_is_not_erased(out):
    shutil.rmtree(out / "checkpoint")
    check_refused(out, "manifest.json is missing", steps=48)
    assert frl.load_run(out, toy()).state.step.tolist() == [8, 8]


@pytest.mark.parametrize("name", ["run.json", "checkpoint/manifest.json"])
def test_a_newer_format_is_refused(out, name):
    edit_json(out / name, lambda content: content.update(format=4))
    check_refused(out, "has format 4.*upgrade")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["options"].update(batch_size=4), "were changed after the checkpoint"),
        (lambda x: x["members"][0]["settings"].update(lr=0.5), "were changed after the checkpoint"),
        (lambda x: x["options"].update(steps=8), "already reached step 12"),
        (lambda x: x["members"].clear(), "run.json is damaged"),
        (lambda x: x.pop("options"), "run.json is damaged"),
    ],
)
def test_an_edited_description_is_refused(out, change, message):
    edit_json(out / "run.json", change)
    check_refused(out, message, trust=True)


def test_a_missing_log_is_written_again(out):
    before = (out / "eval.csv").read_bytes()
    DAMAGE["missing"](out / "eval.csv")
    frl.resume(out, toy(), quiet=True)
    assert (out / "eval.csv").read_bytes().startswith(before)


def test_a_shortened_log_is_refused(out):
    DAMAGE["cut"](out / "eval.csv")
    check_refused(out, "eval.csv was changed")


def test_other_arguments_than_the_runs_own_are_refused(out):
    def wider(key, **settings):
        return toy().init(key, **settings)._replace(extras={"more": key})

    check_refused(out, "steps must be a whole number of at least 24", steps=20)
    check_refused(out, "cannot go on with Pendulum-v1", env="Pendulum-v1")
    check_refused(
        out, "does not fit this state: at extras/more", agent=dataclasses.replace(toy(), init=wider)
    )
    check_refused(out, "trained with the settings", agent=frl.agents.td3(*frl.load_run(out, toy())[3:]))


def test_what_cannot_be_resumed_says_why(tmp_path):
    check_refused(tmp_path, "holds no run")
    train(tmp_path / "none", steps=6, checkpoint_every=0)
    check_refused(tmp_path / "none", "checkpoint_every 0")
    train(tmp_path / "annealed", toy("rollouts"), steps=4, anneal_lr=True)
    check_refused(tmp_path / "annealed", "cannot be extended", agent=toy("rollouts"), steps=8)
    train(tmp_path / "objects", env=Walk, steps=6)
    check_refused(tmp_path / "objects", "pass it again, as env=")
    with pytest.raises(frl.InputError, match="pass it again, as agent="):
        frl.resume(tmp_path / "objects")


def test_a_data_set_may_move_but_not_change(tmp_path):
    path, moved, out, agent = tmp_path / "a.npz", tmp_path / "b.npz", tmp_path / "run", toy("dataset")
    np.savez(path, **columns())
    with stopped(14):
        train(out, agent, dataset=path)
    path.rename(moved)
    check_refused(out, "a.npz", agent=agent)
    np.savez(path, **columns(seed=1))
    check_refused(out, "the data set is not the one", agent=agent)
    assert resume(out, agent, dataset=moved).state.step.tolist() == [24, 24]


def test_other_versions_or_threads_get_a_warning(out, monkeypatch):
    monkeypatch.setattr("functional_rl.run.plan.__version__", "99")
    with pytest.warns(UserWarning, match="versions were .* rounding may differ"):
        resume(out)


def test_a_disk_that_fills_at_any_write_leaves_a_checkpoint_to_go_on_from(runs, tmp_path, monkeypatch):
    def syncing_at_most(count):
        calls = itertools.count()

        def fsync(descriptor):
            if next(calls) >= count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return fsync

    # One checkpoint syncs 4 files of tensors, 2 logs, the manifest, and its folder twice.
    for count in range(10):
        out = shutil.copytree(runs / "stopped", tmp_path / str(count))
        with (
            monkeypatch.context() as patch,
            pytest.raises(OSError, match=r"No space left.*earlier one is whole"),
        ):
            patch.setattr(os, "fsync", syncing_at_most(count))
            resume(out)
        assert not list(out.rglob("*.partial"))
        resume(out)
        assert results(out) == results(runs / "whole")


def test_a_row_and_a_file_that_were_half_written_are_dropped(runs, out):
    with (out / "eval.csv").open("a") as file:
        file.write("0,0,24,-1.")
    (partial := out / "checkpoint/000099-state.safetensors.partial").write_bytes(b"half")
    resume(out)
    assert results(out) == results(runs / "whole") and not partial.exists()


def test_a_second_process_is_kept_out_until_the_first_ends(runs, out):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold, out / ".lock"], **pipes) as first:
        first.stdout.readline()
        check_refused(out, "another process is running")
        first.kill()
    with at_step(16, lambda: check_refused(out, "another process is running")):
        resume(out)
    assert results(out) == results(runs / "whole")
