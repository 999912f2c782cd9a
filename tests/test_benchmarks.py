"""The benchmarks' records. Nothing here is timed."""

import json

from benchmarks import chart, published
from benchmarks.__main__ import RECORDED, verdict
from benchmarks.curves import read_rows
from benchmarks.harness import Figure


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
