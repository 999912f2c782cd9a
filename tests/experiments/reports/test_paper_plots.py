"""Other metrics, the best setting, order and colours, profiles and the probability of improvement."""

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.colors import to_hex

import functional_rl as frl
from functional_rl import cli
from tests.experiments.reports.test_reports import AS_THEY_ARE, SCORES, write
from tests.run.toys import Walk, columns, rows, toy, train

OTHERS = np.array(
    [[0.43, 0.96, 1.56], [0.25, 1.09, 1.36], [0.09, 0.39, 1.72], [0.14, 1.09, 1.58], [0.29, 0.59, 1.36]]
)
# rliable 1.2.0: probability_of_improvement with 20,000 resamples, and create_performance_profile with 2,000.
IMPROVEMENT = (0.5761904761904763, 0.38571429, 0.76666667)
PROFILE = [
    [0.80952381, 0.42857143, 0.19047619],
    [0.71428571, 0.28571429, 0.04761905],
    [0.90595238, 0.57142857, 0.33333333],
]


@pytest.fixture
def folders(tmp_path):
    return [
        write(tmp_path / f"{name}-{env}", column, env=env, recipe=(name, {}))
        for name, scores in (("td3", SCORES), ("sac", OTHERS))
        for env, column in zip("ABC", scores.T, strict=True)
    ]


def test_improvement_and_profiles_agree_with_rliable(folders):
    result = frl.report(*folders, ranges=AS_THEY_ARE, quiet=True)
    found, profile = result.improvement("td3", "sac"), result.profile([0.2, 1, 2])["td3"]
    assert found[0] == pytest.approx(IMPROVEMENT[0], abs=1e-12) == 1 - result.improvement("sac", "td3")[0]
    np.testing.assert_allclose(found, IMPROVEMENT, atol=0.01)
    np.testing.assert_allclose(profile[0], PROFILE[0], atol=1e-8)
    np.testing.assert_allclose(profile, PROFILE, atol=1 / SCORES.size + 1e-8)


@pytest.mark.parametrize("profile", [False, True])
def test_the_figure_has_the_chosen_order_and_colours(folders, profile):
    result = frl.report(*folders, order=["td3"], ranges=AS_THEY_ARE, quiet=True)
    figure = result.figure({"sac": "#123456"}, profile=profile)
    assert [x.get_text() for x in figure.legends[0].get_texts()] == ["td3", "sac"]
    assert to_hex(figure.axes[0].lines[1].get_color()) == "#123456"


def test_the_command_writes_a_pdf_that_repeats_and_prints_the_improvement(folders, tmp_path, capsys):
    flags = (
        f"--plot {tmp_path}/a.pdf --profile {tmp_path}/b.svg --versus sac --order td3 --colors sac=tab:red"
    )
    flags += " --range A 0 1 --range B 0 1 --range C 0 1"
    contents = set()
    for _ in range(2):
        assert cli.main(["report", *map(str, folders), *flags.split()]) == 0
        contents.add((tmp_path / "a.pdf").read_bytes())
    assert len(contents) == 1 and contents.pop().startswith(b"%PDF") and "0.58" in capsys.readouterr().out
    assert (
        "share of runs" in (tmp_path / "b.svg").read_text() and "#d62728" in (tmp_path / "b.svg").read_text()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": ["td4"]}, "Did you mean 'td3'"),
        ({"colors": {"td4": "red"}}, "Did you mean 'td3'"),
        ({"colors": {"td3": "reddish"}}, "no colour"),
        ({"versus": "td4"}, "Did you mean 'td3'"),
        ({"metric": "return_sdt"}, "Did you mean 'return_std'"),
    ],
)
def test_a_bad_choice_is_named_and_writes_nothing(folders, tmp_path, options, message):
    with pytest.raises(frl.InputError, match=message):
        frl.report(*folders, plot=tmp_path / "a.png", quiet=True, **options)
    assert not (tmp_path / "a.png").exists()


def test_the_best_setting_of_each_algorithm_is_kept_with_a_warning(tmp_path):
    grid = {"seeds": [0, 1, 0, 1], "lrs": [0.1, 0.1, 0.2, 0.2]}
    runs = (
        write(tmp_path / "a", [1, 2, 5, 6], **grid),
        write(tmp_path / "b", [4, 4, 0, 7], recipe=("sac", {}), **grid),
    )
    result = frl.report(*runs, best=True, quiet=True)
    assert (
        list(result.scores) == ["sac lr=0.1", "td3 lr=0.2"]
        and "best of 2 on these same runs" in result.notes[0]
    )


def test_any_logged_metric_can_be_shown(tmp_path):
    run = write(tmp_path / "a", [0, 0])
    (run / "metrics.csv").write_text(
        "member,seed,step,loss\n0,0,5,\n1,1,5,\n0,0,10,1\n1,1,10,3\n0,0,15,4\n1,1,15,6\n0,0,20,1"
    )
    result = frl.report(run, write(tmp_path / "b", [0, 0], env="B"), metric="loss", quiet=True)
    found = result.estimates["A"]["td3"]
    assert (result.measure, found.steps, found.curve[0].tolist()) == ("loss", [10, 15], [2, 5])
    assert any("logs no loss" in note for note in result.notes)


def test_arguments_name_the_task_unless_another_environment_is_evaluated_in(tmp_path):
    def pair(name, **options):
        return [write(tmp_path / f"{name}{g}", [g], env_kwargs={"g": g}, **options) for g in (5, 10)]

    assert frl.report(*pair("own"), quiet=True).tasks == ["A g=10", "A g=5"]
    common = frl.report(*pair("common", eval_env="A"), quiet=True)
    assert common.tasks == ["A"] and list(common.scores) == ["env_kwargs=g=5", "env_kwargs=g=10"]


def test_runs_in_different_python_environments_are_not_pooled(tmp_path):
    train(tmp_path / "a", env=Walk)
    train(tmp_path / "b", env=lambda: gym.wrappers.TimeLimit(Walk(), 2), first_seed=2)
    assert frl.report(tmp_path / "a", tmp_path / "b", names=["x", "x"], quiet=True).tasks == [
        "TimeLimit Walk",
        "Walk",
    ]


class Succeeding(Walk):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": True}


def test_a_diverged_member_gets_no_credit_for_its_successes(tmp_path):
    train(tmp_path, env=Succeeding, seeds=1, settings={"lr": [0.1, 1000]})
    assert [x["is_success"] for x in rows(tmp_path / "eval.csv")[-2:]] == ["1", "nan"]
    assert rows(tmp_path / "metrics.csv")[-1]["episode_return"] == "nan"


def test_a_loss_has_no_best_label(tmp_path):
    train(tmp_path)
    with pytest.raises(frl.InputError, match="need not hold for signal"):
        frl.report(tmp_path, metric="signal", best=True)


def test_an_empty_cell_repeats_the_value_before_it(tmp_path):
    train(tmp_path, log_every=1, seeds=4, steps=23)
    [[found]] = [own.values() for own in frl.report(tmp_path, metric="episode_return").estimates.values()]
    assert found.steps[-1] == 23


def test_a_run_without_an_environment_still_has_metrics(tmp_path):
    train(tmp_path, toy("dataset"), None, dataset=columns())
    assert frl.report(tmp_path, metric="signal", quiet=True).scores


def test_an_argument_that_is_newer_than_a_folder_splits_no_label(tmp_path):
    old = write(tmp_path / "old", [1, 2], recipe=("sac", {}))
    new = write(tmp_path / "new", [3, 4], seeds=[2, 3], recipe=("sac", {"actor_rate": "lr"}))
    assert list(frl.report(old, new, quiet=True).scores) == ["sac"]
