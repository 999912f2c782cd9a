"""Diverged and unfinished members flatter nothing, and raw returns of several tasks are never pooled."""

import math

import numpy as np
import pytest
from scipy import stats

import functional_rl as frl
from functional_rl.experiments.reports import estimates
from tests.experiments.reports.test_reports import SCORES, edit, report, write

NAN, LAST = math.nan, -math.inf


@pytest.fixture(autouse=True)
def with_few_resamples(monkeypatch):
    monkeypatch.setattr(estimates, "_RESAMPLES", 500)
    monkeypatch.setattr(estimates, "_CURVE_RESAMPLES", 500)


def only(*folders, **named):
    [[found]] = [own.values() for own in frl.report(*folders, quiet=True, **named).estimates.values()]
    return found


def test_the_interval_is_scipys():
    wanted = stats.bootstrap(
        tuple(SCORES.T), estimates.iqm, n_resamples=500, method="percentile", rng=np.random.default_rng(0)
    )
    np.testing.assert_allclose(estimates.iqm_with_interval(SCORES, 500)[1:], wanted.confidence_interval)


def test_the_iqm_trims_a_diverged_quarter_and_no_more(tmp_path):
    assert only(write(tmp_path / "a", [NAN, 2, 4, 9]))[:2] == (3, LAST)
    assert only(write(tmp_path / "b", [NAN, NAN, 4, 9]))[:3] == (LAST, LAST, 9)


@pytest.mark.parametrize("lost", [(0,), (4,), (0, 1, 2, 3), (0, 1, 2, 3, 4)])
def test_no_figure_rises_when_members_diverge(tmp_path, lost):
    def figures(name, returns):
        rival = write(tmp_path / f"{name}-rival", [-8, -3, 0], recipe=("sac", {}))
        result = frl.report(write(tmp_path / name, returns), rival, ranges={"A": (-2, 2)}, quiet=True)
        found, scores = result.estimates["A"]["td3"], result.scores["td3"]
        parts = (
            found[:3],
            found.curve,
            scores,
            result.improvement("td3", "sac"),
            result.profile([-9, 0])["td3"],
        )
        return np.concatenate([np.ravel(x) for x in (*parts, scores.mean(), np.median(scores))])

    sound = [-9, -7, -5, -1, 1]
    before, after = figures("a", sound), figures("b", [NAN if i in lost else x for i, x in enumerate(sound)])
    assert (after <= before).all() and (after < before).any()


def test_a_diverged_run_loses_to_the_worst_and_ties_with_its_like(tmp_path):
    folders = write(tmp_path / "a", [NAN, 5]), write(tmp_path / "b", [NAN, -1e9], recipe=("sac", {}))
    result = frl.report(*folders, scores=tmp_path / "s.npz", quiet=True)
    assert result.improvement("td3", "sac")[0] == (0.5 + 0 + 1 + 1) / 4
    assert result.profile([-1e300])["td3"][0] == 0.5
    assert np.load(tmp_path / "s.npz")["td3"].tolist() == [[LAST], [5]]


def test_a_setting_that_diverges_is_not_the_best(tmp_path):
    grid = {"seeds": [0, 1, 2, 3] * 2, "lrs": [1] * 4 + [2] * 4}
    assert [*report(write(tmp_path / "a", [9, NAN, NAN, NAN, *[9] * 4], **grid), best=True)[0]] == ["lr=2"]
    assert [*report(write(tmp_path / "b", [9, 9, 9, NAN, *[9] * 4], **grid), best=True)[0]] == ["lr=2"]


def test_a_run_that_stopped_by_diverging_stays_last_and_cuts_no_other_short(tmp_path):
    sound = write(tmp_path / "a", [[1, 2, 3], [2, 3, 4], [3, 4, 5]], steps=(10, 20, 30))
    found = only(sound, write(tmp_path / "b", [[9, NAN]], steps=(10, 14), seeds=[3], planned=30))
    assert (found.steps, found.curve[0].tolist()) == ([10, 20, 30], [2.5, 2.5, 3.5])
    assert (found.runs, found.diverged, found.unfinished) == (4, 1, False)


def test_one_diverged_member_of_a_pbt_run_does_not_lift_its_mean(tmp_path):
    assert only(write(tmp_path / "a", [NAN, 9], pbt_every=5)).iqm == LAST


def test_a_diverged_member_has_no_other_metric_either(tmp_path):
    run = write(tmp_path / "a", [[1, NAN], 1])
    (run / "metrics.csv").write_text(
        "member,seed,step,loss,is_success\n0,0,10,1,1\n1,1,10,3,0\n0,0,20,0,\n1,1,20,3,0\n"
    )
    np.testing.assert_array_equal(only(run, metric="loss").curve[0], [2, NAN])
    assert only(run, metric="is_success").curve[0].tolist() == [0.5, LAST]


def test_a_member_that_never_logs_a_success_is_not_dropped_from_its_label(tmp_path):
    run = write(tmp_path / "a", [1, 1])
    (run / "metrics.csv").write_text("member,seed,step,is_success\n0,0,20,1\n1,1,20,\n")
    with pytest.raises(frl.InputError, match="logs no is_success for member 1"):
        report(run, metric="is_success")


def test_the_plot_takes_a_band_down_to_its_edge_and_marks_a_lost_line(tmp_path):
    run = write(tmp_path / "a", [[1, NAN, NAN], [2, 2, NAN], 3, 4], steps=(10, 20, 30))
    [axes] = frl.report(run, quiet=True).figure().axes
    marks, band = axes.collections
    edge = axes.get_ylim()[0]
    assert edge < 1 and marks.get_offsets().tolist() == [[30, edge]]
    assert [20, edge] in band.get_paths()[0].vertices.tolist()


@pytest.mark.parametrize("choice", ["best", "versus", "scores", "profile"])
def test_an_unfinished_label_is_ranked_only_at_a_step_that_it_has_reached(tmp_path, choice):
    early = write(tmp_path / "a", [5], steps=(10,), planned=20)
    folders = early, write(tmp_path / "b", [[6, 4]], lrs=[0.2])
    values = {"best": True, "versus": "lr=0.2", "scores": tmp_path / "s.npz", "profile": tmp_path / "p.svg"}
    with pytest.raises(frl.InputError, match=r"lr=0.1 on A is unfinished.*--step 10"):
        report(*folders, **{choice: values[choice]})
    assert report(*folders, step=10, **{choice: values[choice]})[0]["lr=0.2"] == [[6]]


def test_an_unfinished_label_is_marked_and_a_shorter_budget_is_not(tmp_path, capsys):
    longer = write(tmp_path / "b", [[6, 4]], lrs=[0.2])
    assert [*report(write(tmp_path / "short", [5], steps=(10,)), longer, best=True)[0]] == ["lr=0.1"]
    frl.report(write(tmp_path / "a", [5], steps=(10,), planned=20), longer)
    assert capsys.readouterr().out.count("(unfinished)") == 1


def two_tasks(tmp_path, small, large):
    grid = {"seeds": [0, 0], "lrs": [1, 2]}
    return write(tmp_path / "a", small, **grid), write(tmp_path / "b", large, env="B", **grid)


def test_raw_returns_of_two_tasks_give_no_pooled_figure(tmp_path):
    folders, ranges = two_tasks(tmp_path, [0, 1], [600, 500]), {"A": (0, 1), "B": (0, 1000)}
    raw = frl.report(*folders, quiet=True)
    assert list(raw.estimates) == ["A", "B"] and raw.improvement("lr=1", "lr=2")[0] == 0.5
    for pooled in (lambda: raw.profile([0]), lambda: report(*folders, best=True)):
        with pytest.raises(frl.InputError, match="--range TASK LOW HIGH"):
            pooled()
    best = frl.report(*folders, best=True, ranges=ranges, quiet=True)
    assert {label: x.iqm for label, x in best.estimates["all tasks"].items()} == {"lr=2": 0.75}
    assert best.profile([0.6])["lr=2"][0] == 0.5


def test_a_label_that_wins_every_task_is_the_best_without_ranges(tmp_path):
    assert [*report(*two_tasks(tmp_path, [0, 1], [500, 600]), best=True)[0]] == ["lr=2"]


@pytest.mark.parametrize(("column", "is_pooled"), [("is_success", True), ("score", True), ("cost", False)])
def test_only_a_measure_with_one_scale_is_pooled_without_ranges(tmp_path, column, is_pooled):
    runs = [
        edit(x, lambda text: text.replace("return_std", column)) for x in two_tasks(tmp_path, [0, 1], [2, 3])
    ]
    assert ("all tasks" in frl.report(*runs, metric=column, quiet=True).estimates) == is_pooled


def test_a_shaped_return_says_so_beside_the_tasks_own(tmp_path, capsys):
    late = write(tmp_path / "a", [0], wrappers=["mine:bonus"])
    (late / "eval.csv").write_text("member,seed,step,return,unwrapped_return\n0,0,10,1,\n0,0,20,50,2\n")
    result = frl.report(late)
    found = result.estimates["A mine:bonus (shaped return)"]["td3"]
    assert (found.iqm, found.unwrapped) == (50, 2) and "unwrapped" in capsys.readouterr().out
    own = frl.report(late, metric="unwrapped_return", best=True, quiet=True).estimates["A mine:bonus"]
    assert own["td3"].curve[0].tolist() == [1, 2]
    not_yet = write(tmp_path / "b", [4], seeds=[1], wrappers=["mine:bonus"])
    assert report(late, not_yet)[0] == {"td3": [[50], [4]]}
    plain = write(tmp_path / "c", [4], seeds=[1])
    assert frl.report(late, plain, tasks=["A", "A"], quiet=True).tasks == ["A", "A (shaped return)"]


def test_clipped_rewards_that_an_earlier_release_scored_are_called_shaped(tmp_path):
    old = write(tmp_path / "a", [1], wrappers=["ClipReward"])
    assert frl.report(old, quiet=True).tasks == ["A ClipReward (shaped return)"]
    assert frl.report(write(tmp_path / "b", [1], wrappers=["ClipReward"], eval_env="A")).tasks == ["A"]
