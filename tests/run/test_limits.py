"""Absurd sizes are refused at once, within the memory that the process may really use."""

import multiprocessing
import resource
import sys
import zipfile

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import cli
from functional_rl._base import memory
from functional_rl.run.store import tables
from tests.run.toys import columns, rows, train

TD3 = "td3 --env Pendulum-v1 --steps 2000"
ABSURD = {
    f"{TD3} --hidden 10000000": "at most",
    f"{TD3} --hidden 100000 100000": "memory",
    f"{TD3} --num-critics 100000000": "at most",
    f"{TD3} --num-critics 50000": "memory",
    f"{TD3} --num-envs 100000000": "at most",
    f"{TD3} --num-envs 60000 --seeds 100": "at most",
    f"{TD3} --seeds 100000000": "members",
    f"{TD3} --n-step 100000000": "at most",
    f"{TD3} --batch-size 10000000000": "batch_size",
    f"{TD3} --frame-stack 1000000000": "at most",
    f"{TD3} --eval-episodes 100000000000": "at most",
    "td3 --env Pendulum-v1 --steps 1000000000 --replay-size 200000000": "replay_size",
    "ppo --env CartPole-v1 --steps 2000 --rollout-steps 10000000000": "rollout_steps",
    "iql --dataset {folder}/huge.npz --steps 10": "huge.npz",
    "{folder}/dotted.toml": "parts",
    "{folder}/long.toml": "at most",
}


def capped(argv, log):
    resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    with open(log, "w") as sys.stderr:
        status = cli.main(argv)
    sys.stderr = sys.__stderr__
    sys.exit(status)


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="a CUDA build of torch maps more than the cap")
@pytest.mark.parametrize("words", ABSURD)
def test_an_absurd_input_is_refused_under_a_4_gb_cap(tmp_path, words):
    np.savez(tmp_path / "huge.npz", **{name: x for name, x in columns().items() if name != "observations"})
    with (
        zipfile.ZipFile(tmp_path / "huge.npz", "a") as archive,
        archive.open("observations.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
        )
    (tmp_path / "dotted.toml").write_text("a." * 200_000 + "a = 1\n")
    (tmp_path / "long.toml").write_text('algorithm = "td3"\nenv = "Pendulum-v1"\nsteps = 1e30\n')
    argv = ["train", *words.format(folder=tmp_path).split(), "--out", str(tmp_path / "run")]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["functional_rl.cli.train", "pytest"])
    process = context.Process(target=capped, args=(argv, tmp_path / "log"))
    process.start()
    process.join()
    said = (tmp_path / "log").read_text()
    assert process.exitcode == 2 and ABSURD[words] in said and len(said) < 500, said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "group", "names"),
    [
        ("0::/jobs/7", "jobs", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/7",
            "memory/jobs",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_quota_of_a_container_or_job_counts(tmp_path, monkeypatch, line, group, names):
    (tmp_path / group / "7").mkdir(parents=True)
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    files = {
        f"7/{names[0]}": "max",
        names[0]: "9000000",
        names[1]: "5000000",
        "memory.stat": f"{names[2]} 1000000",
    }
    for name, text in files.items():
        (tmp_path / group / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.free_bytes(torch.device("cpu")) == 5_000_000
    with pytest.raises(frl.InputError, match=r"only 5\.0 MB of memory"):
        train(tmp_path / "run", steps=10**6)


def test_no_cell_becomes_a_formula(tmp_path):
    cells = ["=1+1", "+a", "-a", "@a", " =1", "\t1", "-1.5e-3", "-inf", "a=b", -2]
    tables.append_rows(tmp_path / "log.csv", [{"=name": cell} for cell in cells])
    expected = ["'=1+1", "'+a", "'-a", "'@a", "' =1", "'\t1", "-1.5e-3", "-inf", "a=b", "-2"]
    assert [row["'=name"] for row in rows(tmp_path / "log.csv")] == expected


def test_a_data_sets_name_stays_text_in_a_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=1+1.npz", "plain.npz"):
        np.savez(name, **columns())
    words = (
        "sweep iql --dataset =1+1.npz plain.npz --env tests.run.toys:Walk-v0 --hidden 2 --steps 2 --no-jit"
    )
    assert cli.main([*words.split(), "--batch-size", "2", "--eval-episodes", "1", "--out", "sweep"]) == 0
    cells = [cell for path in tmp_path.glob("sweep/*.csv") for row in rows(path) for cell in row.values()]
    assert "'=1+1.npz" in cells and "=1+1.npz" not in cells


def test_actions_slightly_out_of_bounds_are_clipped_on_request(tmp_path):
    data = columns()
    data["actions"][:2, 0] = 1.02, -1.3
    np.savez(tmp_path / "data.npz", **data)
    options = {"dataset": tmp_path / "data.npz", "agent": frl.Recipe("iql", {"hidden": [2]}), "batch_size": 2}
    with pytest.raises(frl.InputError, match="clip_actions"):
        train(tmp_path / "run", steps=2, **options)
    train(tmp_path / "run", steps=2, clip_actions=True, **options)
    run = frl.load_run(tmp_path / "run")
    clipped = frl.data.load_dataset(tmp_path / "data.npz", *run[3:], clip_actions=True).transitions.action
    np.testing.assert_allclose(clipped, data["actions"].clip(-1, 1), rtol=1e-6)
