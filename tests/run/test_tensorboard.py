"""Read back with TensorBoard's own readers."""

import math
import os
import threading
import time

import pytest

from functional_rl.run.members import Member
from functional_rl.run.tensorboard import Boards

plugin = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")


def boards(out, count):
    return Boards(out, [Member(number, number, {}) for number in range(count)])


def read(out, member):
    """As the server reads a run."""
    found = plugin.EventAccumulator(str(out / f"tensorboard/member-{member}"), {"tensors": 0}).Reload()
    return {
        tag: [(x.step, x.tensor_proto.float_val[0]) for x in found.Tensors(tag)]
        for tag in found.Tags()["tensors"]
    }


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="open files cannot be listed")
def test_members_take_no_threads_and_no_open_files(tmp_path):
    many, before = boards(tmp_path, 200), (threading.active_count(), len(os.listdir("/dev/fd")))
    many.add("eval", 5, {"return": range(200)})
    assert threading.active_count() <= before[0] and len(os.listdir("/dev/fd")) <= before[1]
    assert read(tmp_path, 199) == {"eval/return": [(5, 199)]}


def test_cells_may_be_empty_nan_or_late(tmp_path):
    two = boards(tmp_path, 2)
    two.add("metrics", 1, {"loss": ["", "0.5"]})
    two.add("metrics", 2, {"loss": ["2", "nan"], "is_success": [1, ""]})
    assert read(tmp_path, 0) == {"metrics/loss": [(2, 2)], "metrics/is_success": [(2, 1)]}
    [(first, (step, value))] = read(tmp_path, 1).values()
    assert first == (1, 0.5) and step == 2 and math.isnan(value)


def test_each_resumption_hides_what_was_interrupted_even_if_the_clock_goes_back(tmp_path, monkeypatch):
    for attempt, steps in enumerate([(1, 2, 3, 4), (2, 3, 4), (3,)]):
        monkeypatch.setattr(time, "time", lambda now=2e9 - 100 * attempt: now)
        one = boards(tmp_path, 1)
        for step in steps:
            one.add("eval", step, {"return": [attempt]})
    assert read(tmp_path, 0) == {"eval/return": [(1, 0), (2, 1), (3, 2)]}
