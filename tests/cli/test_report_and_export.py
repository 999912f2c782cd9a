import csv
import json
import shutil

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl.cli import main


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    flags = "--steps 8 --warmup 4 --eval-every 4 --eval-episodes 1 --hidden 8 --batch-size 4 --no-jit"
    grid = "--seeds 2 --lr 1e-3 1e-2 --normalize-observations --frame-stack 2"
    assert (
        main(["train", "td3", "--env", "Pendulum-v1", "--out", str(out), *flags.split(), *grid.split()]) == 0
    )
    return out


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def sweep(run):
    """A shard that holds the second of two populations, with members 4 to 7 and no log."""
    out = shutil.copytree(run, run.parent / "sweep/population-1", ignore=shutil.ignore_patterns("eval.csv"))
    described = json.loads((out / "run.json").read_text())
    later = [member | {"number": member["number"] + 4} for member in described["members"]]
    (out / "run.json").write_text(json.dumps(described | {"members": later}))
    populations = [
        {"folder": f"population-{i}", "static": {}, "members": x}
        for i, x in enumerate([described["members"], later])
    ]
    (out.parent / "sweep.json").write_text(json.dumps({"format": 1, "populations": populations}))


def test_report_gives_a_table_a_plot_and_the_last_returns(run, capsys):
    assert main(["report", "run", "--scores", "s.npz", "--range", "Pendulum-v1", "-2000", "0"]) == 0
    assert "lr=0.001" in capsys.readouterr().out
    assert (run / "report.png").read_bytes().startswith(b"\x89PNG")
    last = [float(row["return"]) for row in csv.DictReader((run / "eval.csv").read_text().splitlines())][-4:]
    scores = np.load("s.npz")
    np.testing.assert_allclose([*scores["lr=0.001"], *scores["lr=0.01"]], 1 + np.c_[last] / 2000)


@pytest.mark.parametrize(("top", "member"), [("run", "2"), ("sweep", "6")])
def test_export_writes_the_member_that_was_asked_for(run, sweep, top, member, capsys):
    assert main(["export", top, "--member", member, "--to", "policy.pt2"]) == 0
    printed = capsys.readouterr()
    assert "obs: float32 [N, 2, 3]" in printed.out and not printed.err
    loaded, obs = frl.load_run(run), torch.linspace(-1, 1, 6).view(1, 2, 3)
    wanted = loaded.agent.act(frl.tree.take(loaded.state, 2), obs)
    torch.testing.assert_close(torch.export.load("policy.pt2").module()(obs), wanted, atol=1e-6, rtol=0)


def test_export_says_when_the_run_is_unfinished(run, capsys):
    (run / "eval.csv").write_text("".join((run / "eval.csv").read_text().splitlines(True)[:5]))
    assert main(["export", "run", "--member", "0", "--to", "policy.pt2"]) == 0
    assert "step 4 of 8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export run --member -1 --to a.pt2", "no member -1, only members 0-3"),
        ("export sweep --member 8 --to a.pt2", "no member 8, only members 0-7"),
        ("export sweep --member 0 --to a.pt2", "population-0, which has not run"),
        ("export . --member 0 --to a.pt2", "holds no run"),
        ("report run --range Pendulum-v1 low high", "two numbers"),
    ],
)
def test_bad_commands_are_refused(run, sweep, command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in run.parent.iterdir()) == ["run", "sweep"]
