"""The benchmarks' records, and their peers' work. Nothing here is timed."""

import json
import os
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import chart, published
from benchmarks.__main__ import RECORDED, verdict
from benchmarks.contenders import rltools_run
from benchmarks.curves import read_rows
from benchmarks.harness import Figure, megabytes_in, timed
from benchmarks.whole_runs import TASKS

needs_rltools = pytest.mark.skipif(
    not (find_spec("rltools") and find_spec("scipy_openblas32")), reason="needs the bench extra"
)


def test_every_bar_of_the_chart_is_recorded():
    assert {name for bars in chart.BARS.values() for name in bars.values()} <= {
        *json.loads(RECORDED.read_text())
    }


def test_a_verdict_knows_which_way_is_worse():
    assert verdict(Figure("speed", 2.0, 3), 3.0) == "target 3 MISSED   recorded 3 REGRESSED"
    assert verdict(Figure("cost", 2.0, 3, at_most=True), 3.0) == "target 3   recorded 3"


def test_a_curve_is_kept_a_seed_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "RESULTS", tmp_path)
    for folder, seed, score in (("a", 0, 1), ("b", 1, 2), ("c", 0, 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "eval.csv").write_text(f"step,seed,return\n10,{seed},{score}\n")
        published.keep("simba-cartpole", tmp_path / folder)
    kept = [tuple(row.values()) for row in read_rows(tmp_path / "simba-cartpole.csv")]
    assert kept == [("1", "20", "2.0"), ("0", "20", "3.0")]


def test_recording_keeps_the_figures_that_were_not_run(tmp_path, monkeypatch):
    (recorded := tmp_path / "recorded.json").write_text('{"run": 9, "not run": 3}')
    monkeypatch.setattr(command, "RECORDED", recorded)
    monkeypatch.setitem(command.BENCHMARKS, "one", lambda: [Figure("run", 1.234), Figure("new", 2)])
    monkeypatch.setattr("sys.argv", ["benchmarks", "one", "--record"])
    assert command.main() == 0
    assert json.loads(recorded.read_text()) == {"run": 1.23, "new": 2, "not run": 3}


def test_a_folders_size_counts_nested_and_hidden_files(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a").write_bytes(bytes(300_000))
    (tmp_path / ".b").write_bytes(bytes(200_000))
    assert megabytes_in(tmp_path) == 0.5


def _built(source, sizes, folder):
    flags = [*rltools_run.back_ends()["OpenBLAS"], f"-I{rltools_run.PROGRAMS}"]
    return rltools_run.build(source, sizes, "OpenBLAS", flags, folder)


@needs_rltools
def test_the_cartpole_for_rltools_is_gymnasiums(tmp_path):
    (source := tmp_path / "one_step.cpp").write_text("""
        #include "cartpole.h"
        int main(int argc, char** argv) {
            auto x = [&](int i) { return std::strtof(argv[i], nullptr); };
            for (int i = 1; i < argc; i += 5) {
                auto s = CartPole::pushed({x(i), x(i + 1), x(i + 2), x(i + 3)}, x(i + 4));
                std::printf("%g %g %g %g ", s.position, s.velocity, s.angle, s.spin);
                std::printf("%d ", CartPole::has_failed(s));
            }
        }""")
    env, rng, given, expected = gym.make("CartPole-v1").unwrapped, np.random.default_rng(0), [], []
    for state, action in zip(rng.uniform(-1, 1, (200, 4)) * [3, 2, 0.3, 2], [0, 1] * 100, strict=True):
        env.reset()
        env.state = state
        obs, _, terminated, *_ = env.step(action)
        given += [*state, action]
        expected += [*obs, terminated]
    _, printed = timed([str(_built(source, {"lr": 0}, tmp_path).path), *map(str, given)])
    np.testing.assert_allclose([float(x) for x in printed.split()], expected, atol=1e-4)


@needs_rltools
@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("td3", -300), ("ppo", 450)])
def test_rltools_learns_our_tasks(name, least, tmp_path):
    program = _built(rltools_run.PROGRAMS / f"{name}.cpp", TASKS[name].sizes(), tmp_path)
    returns = rltools_run.train(program, range(3), sorted(os.sched_getaffinity(0))[:2]).returns
    assert len(returns) == 3
    assert np.median(returns) > least
