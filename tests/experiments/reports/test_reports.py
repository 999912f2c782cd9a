import importlib.util
import json
import math
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import functional_rl as frl

# rliable 1.2.0: get_interval_estimates with aggregate_iqm and 50,000 resamples, on these runs x tasks.
SCORES = np.array(
    [
        [0.43, 1.07, 3.13],
        [0.21, 1.09, 1.7],
        [0.18, 0.56, 1.72],
        [0.17, 0.84, 3.96],
        [0.29, 0.98, 1.51],
        [0.12, 2.97, 2.68],
        [0.06, 0.91, 0.93],
    ]
)
AS_THEY_ARE = dict.fromkeys("ABC", (0, 1))
RLIABLE = {"all tasks": (0.9372727272727271, 0.76454545, 1.31818182), "A": (0.194, 0.12, 0.306)}


def write(path, returns, *, steps=(10, 20), seeds=None, lrs=None, env="A", recipe=("td3", {}), **options):
    """A run's folder. Each of `returns` is one member's at each step, or the same at all."""
    seeds, lrs = seeds or range(len(returns)), lrs or [0.1] * len(returns)
    extra = options.pop("settings", {})
    members = [{"number": i, "seed": s, "settings": {"lr": lrs[i], **extra}} for i, s in enumerate(seeds)]
    described = {
        "format": 1,
        "recipe": recipe and {"algorithm": recipe[0], "arguments": recipe[1]},
        "env": env,
        **options.pop("described", {}),
        "options": {"steps": options.pop("planned", steps[-1]), **options},
        "members": members,
    }
    described["first_steps"] = described["options"]["steps"]
    path.mkdir(parents=True)
    (path / "run.json").write_text(json.dumps(described))
    rows = [
        f"{i},{seed},{step},{np.broadcast_to(returns[i], len(steps))[k]},0.25\n"
        for k, step in enumerate(steps)
        for i, seed in enumerate(seeds)
    ]
    (path / "eval.csv").write_text("".join(["member,seed,step,return,return_std\n", *rows]))
    return path


def edit(run, change):
    (run / "eval.csv").write_bytes(change((run / "eval.csv").read_text()).encode())
    return run


def report(*folders, **named):
    result = frl.report(*folders, quiet=True, **named)
    return {label: x.tolist() for label, x in result.scores.items()}, "\n".join(result.notes)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_agrees_with_rliable_and_repeats(tmp_path):
    folders = [write(tmp_path / env, column, env=env) for env, column in zip("ABC", SCORES.T, strict=True)]
    result, again = (frl.report(*x, ranges=AS_THEY_ARE, quiet=True) for x in (folders, folders[::-1]))
    np.testing.assert_array_equal(result.scores["td3"], SCORES)
    for task, (iqm, low, high) in RLIABLE.items():
        found = result.estimates[task]["td3"]
        print(found[:3])
        assert found.iqm == pytest.approx(iqm, abs=1e-12)
        assert (found.low, found.high) == pytest.approx((low, high), abs=0.01 * (high - low))
        assert found.curve[:, -1] == pytest.approx((iqm, low, high), abs=0.1 * (high - low))
        assert found[:3] == again.estimates[task]["td3"][:3]


def test_runs_are_redrawn_within_each_task(tmp_path):
    folders = write(tmp_path / "a", [0] * 4), write(tmp_path / "b", [100] * 4, env="B")
    pooled = frl.report(*folders, ranges=dict.fromkeys("AB", (0, 1)), quiet=True).estimates["all tasks"]
    assert pooled["td3"][:3] == (50, 50, 50)
    assert report(*folders, ranges={"A": (-1, 1), "B": (0, 400)})[0] == {"td3": [[0.5, 0.25]] * 4}


def test_labels_show_only_what_differs_in_learning(tmp_path):
    write(tmp_path / "a", [1, 2], seeds=[0, 0], lrs=[1e-3, 2e-4])
    write(tmp_path / "b", [3], seeds=[1], lrs=[1e-3], device="cuda", jit=False, eval_episodes=3, utd=1)
    assert list(report("a", "b")[0].items()) == [("lr=0.0002", [[2]]), ("lr=0.001", [[1], [3]])]
    write(tmp_path / "c", [4], recipe=("sac", {"hidden": [8, 8]}))
    write(tmp_path / "d", [5], recipe=("sac", {"hidden": [8, 8], "critic_loss": "huber"}), prioritized=True)
    assert list(report("b", "c", "d")[0]) == [
        "sac prioritized=False",
        "sac prioritized=True critic_loss=huber",
        "td3",
    ]


def test_a_default_that_follows_the_task_does_not_split_a_label(tmp_path):
    for name, env, entropy in [("a", "A", -1.0), ("b", "B", -6.0), ("c", "B", -3.0)]:
        write(tmp_path / name, [entropy], env=env, settings={"target_entropy": entropy})
    assert report("a", "b")[0] == {"td3": [[-1, -6]]}
    assert list(report("b", "c")[0]) == ["target_entropy=-3", "target_entropy=-6"]


def test_agents_that_were_python_objects_are_pooled_only_by_name(tmp_path):
    write(tmp_path / "x/run", [1], recipe=None), write(tmp_path / "y/run", [2], seeds=[1], recipe=None)
    assert report("x/run", "y/run")[0] == {"x/run": [[1]], "y/run": [[2]]}
    assert report("x/run", "y/run", names=["mine", "mine"])[0] == {"mine": [[1], [2]]}
    assert report("x/run", "y/run", names=["mine", "mine"], tasks=["b", "a"])[0] == {"mine": [[2, 1]]}


def test_each_data_set_is_a_task_and_its_scores_are_used(tmp_path):
    for checksum, name in enumerate(["medium.npz", "expert.npz"]):
        run = write(tmp_path / name[0], [1], described={"dataset": name, "dataset_checksum": checksum})
        edit(run, lambda text: text.replace("return_std", "score"))
    result = frl.report("m", "e", quiet=True)
    assert (result.tasks, result.measure) == (["A (expert.npz)", "A (medium.npz)"], "score")
    assert result.scores["td3"].tolist() == [[0.25, 0.25]]


def test_a_seed_counts_once(tmp_path):
    write(tmp_path / "a", [1, 2]), write(tmp_path / "other", [9], seeds=[1])
    write(tmp_path / "longer", [[1, 1, 5], [2, 2, 6]], steps=(10, 20, 30))
    assert report("a", tmp_path / "a")[0] == {"td3": [[1], [2]]}
    scores, notes = report("a", "longer")
    assert scores == {"td3": [[5], [6]]} and "a repeats seeds 0-1 of td3 from longer" in notes
    with pytest.raises(frl.InputError, match="a and other both hold seed 1 of td3"):
        report("a", "other")


def test_a_pbt_run_is_one_sample(tmp_path):
    for name, returns, first in [("a", [1, 2, 3, 10], 0), ("b", [5] * 4, 2), ("overlapping", [7] * 4, 1)]:
        write(tmp_path / name, returns, seeds=[first, first + 1] * 2, lrs=[1, 1, 2, 2], pbt_every=5)
    alone = frl.report("a", quiet=True).estimates["A"]["td3"]
    assert (alone.runs, alone.iqm) == (1, 4) and math.isnan(alone.low)
    scores, notes = report("a", "b", write(tmp_path / "plain", [0]))
    assert scores == {"pbt_every=0 lr=0.1": [[0]], "pbt_every=5 lr=1,2": [[4], [5]]}
    assert "a used PBT, so it is one run" in notes
    with pytest.raises(frl.InputError, match="both hold seed 1"):
        report("a", "overlapping")


def test_a_diverged_member_is_named_and_counts_as_the_worst(tmp_path, capsys):
    write(tmp_path / "a", [[-7, 1], [0, math.nan], 3, math.nan], seeds=[0, 1, 2, 0], lrs=[1, 1, 1, 9])
    result = frl.report("a", plot="a.png")
    assert result.scores["lr=1"].tolist() == [[1], [-math.inf], [3]]
    assert "a: member 1 (seed 1) diverged by step 20." in result.notes
    [row] = [line for line in capsys.readouterr().out.splitlines() if "lr=9" in line]
    assert "-7" not in row
    write(tmp_path / "b", [math.nan] * 2)
    assert frl.report("b", plot="b.png").estimates["A"]["td3"].iqm == -math.inf


def test_unequal_steps_are_compared_where_they_meet(tmp_path):
    write(tmp_path / "a", [[1, 2, 3]], steps=(10, 20, 30))
    write(tmp_path / "b", [[4, 5]], steps=(5, 20), seeds=[1], planned=30)
    write(tmp_path / "c", [0], steps=(7,), seeds=[2])
    scores, notes = report("a", "b")
    assert scores == {"td3": [[2], [5]]} and "b is unfinished: member 0 reached step 20 of 30" in notes
    assert report("a", step=19)[0] == {"td3": [[1]]}
    with pytest.raises(frl.InputError, match="share no evaluation step"):
        report("a", "c")


def test_gaps_between_tasks_are_named(tmp_path):
    write(tmp_path / "a", [1, 2, 3], seeds=[0, 1, 0], lrs=[1, 1, 2])
    write(tmp_path / "b", [4], lrs=[1], env="B", steps=(50,))
    scores, notes = report("a", "b", plot="a.png")
    assert scores == {"lr=1": [[1, 4]]}
    assert "lr=2 has no runs on B" in notes and "take the first 1 of each" in notes


def test_shards_merge_and_absent_populations_are_named(tmp_path):
    populations = [{"folder": f"population-{i}", "static": {}, "members": [{"number": i}]} for i in range(4)]
    for i, top in enumerate("aba"):
        write(tmp_path / top / f"population-{i}", [i], seeds=[i], recipe=None)
        (tmp_path / top / "sweep.json").write_text(json.dumps({"format": 1, "populations": populations}))
    (tmp_path / "a/population-2/eval.csv").unlink()
    scores, notes = report("a", "b")
    assert scores == {"a": [[0], [1]]} and notes.count("is missing") == 1
    assert "population-3 is missing, with member 3" in notes and "population-2 is unfinished" in notes
    assert "population-1 is missing" in report("a")[1]


def test_a_row_cut_anywhere_never_gives_a_wrong_number(tmp_path):
    path = write(tmp_path / "a", [[1.5, 22.5]]) / "eval.csv"
    whole = path.read_text()
    for size in range(whole.index("0,0,20"), len(whole) + 1):
        path.write_text(whole[:size])
        scores, notes = report("a")
        assert scores["td3"] == ([[1.5]] if "unfinished" in notes else [[22.5]])
    assert "unfinished" not in notes


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,,\r\n",
        lambda text: text.replace("\n", "\r").strip(),
        lambda text: text.replace(",20,", ',"2.00E+01",').strip(),
        lambda text: "\n".join(sorted(text.splitlines(), reverse=True)) + "\n",
    ],
)
def test_what_a_spreadsheet_saves_gives_the_same_result(tmp_path, change):
    clean = report(run := write(tmp_path / "a", [[1, 2.5], [3, 4.5]]))
    assert report(edit(run, change)) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(",", ";").replace(".", ","), "save it again with commas"),
        (lambda text: text.replace("2.5", '"2,5"'), "line 4: return must be a number"),
        (lambda text: text.replace("2.5", "2,5"), "line 4: 6 cells under 5 columns"),
        (lambda text: text + "1,1,20,0,0\n", "a second row for member 1 at step 20"),
        (lambda text: text + "1,7,30,0,0\n", "no member 1 with seed 7"),
        (lambda text: text[:9], "nothing to report"),
    ],
)
def test_a_damaged_log_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(frl.InputError, match=message):
        report(edit(write(tmp_path / "a", [[1, 2.5], [3, 4.5]]), change))


def test_names_stay_text_in_the_table_the_plot_and_the_scores(tmp_path, capsys):
    name, task = r"_[/b] $\x$ :smile:", "[red]$a^$"
    write(tmp_path / "a", [1, 2], env=task)
    for _ in range(2):
        frl.report("a", names=[name], plot="a.svg", scores="a.npz")
    printed, drawn = capsys.readouterr().out, list(ElementTree.parse("a.svg").getroot().itertext())
    assert all(text in printed and text in drawn for text in (name, task))
    assert {label: x.tolist() for label, x in np.load("a.npz").items()} == {name: [[1], [2]]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plot": "a.jpg"}, ".png or .svg"),
        ({"plot": "no/a.png"}, "no folder"),
        ({"scores": "data.npz"}, "not a report's scores"),
        ({"names": ["x", "y"]}, "one name for each"),
        ({"ranges": {"A": (1, 1)}}, "the lower first"),
        ({"ranges": {"Z": (0, 1)}}, "Z"),
        ({"step": 0}, "step"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    np.savez("data.npz", reward=[1])
    with pytest.raises(frl.InputError, match=message):
        report(write(tmp_path / "a", [1]), **arguments)
    assert list(np.load("data.npz")) == ["reward"]


def test_a_folder_without_a_run_or_a_missing_extra_is_named(tmp_path, monkeypatch):
    (write(tmp_path / "a", [1]) / "run.json").write_text('{"format": 1}')
    for folder, message in [(".", "holds no run"), ("absent", "not a folder"), ("a", "run.json is damaged")]:
        with pytest.raises(frl.InputError, match=message):
            report(folder)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(frl.InputError, match="report extra: pip install matplotlib scipy"):
        report("a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("return_std", "return"), "two columns called 'return'"),
        (lambda text: f"My results\n{text}", "column names in line 2"),
        (lambda text: f"sep=,\n{text}", "column names in line 2"),
        (str.title, "no column 'member'; its first is 'Member'"),
    ],
)
def test_a_header_that_was_edited_is_named(tmp_path, change, message):
    with pytest.raises(frl.InputError, match=message):
        report(edit(write(tmp_path / "run", [1, 2]), change))


def test_a_line_of_spaces_is_no_row(tmp_path):
    spaced = edit(write(tmp_path / "spaced", [1, 2]), lambda text: text.replace("\n", "\n  \n"))
    assert report(spaced) == report(write(tmp_path / "clean", [1, 2]))
