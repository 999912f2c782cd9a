"""The four tasks from bsuite play its recorded episodes, and their arguments reach every part of a run."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import testing, tree
from functional_rl.envs.host.sources import resolved

CASES = json.loads(Path(__file__).with_name("bsuite_episodes.json").read_text())["cases"]
KEYS = frl.split(frl.key(0), 1000)
pytestmark = pytest.mark.filterwarnings("ignore:no update will be made")


def first_episodes(env, keys=KEYS):
    return tree.vmap(env.begin, (0, None))(keys, {})


def observations(env, written):
    """As record_bsuite.py wrote them: a board is the places of its ones."""
    shape = env.observation_space.shape
    if len(shape) == 1:
        return torch.tensor(written)
    return torch.tensor(np.array([np.isin(np.arange(np.prod(shape)), x) for x in written])).view(-1, *shape)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']} {case['kwargs']}")
def test_each_step_is_bsuites(case):
    env = resolved(case["id"], case["kwargs"])
    obs = torch.stack([observations(env, x["obs"]) for x in case["episodes"]], 1).float()
    actions, rewards = (torch.tensor([x[n] for x in case["episodes"]]).T for n in ("actions", "rewards"))
    # The first observation shows the whole state, so one of our resets shares each of bsuite's.
    ours = first_episodes(env, KEYS[:50])
    is_shared = (obs[0, :, None] == ours.obs).flatten(2).all(2)
    assert is_shared.any(1).all() and env.max_steps == len(actions)
    state = tree.map(lambda x: x[is_shared.int().argmax(1)], ours.state)
    for time, action in enumerate(actions):
        state, shown, reward, ended = tree.vmap(env.step, (0, 0, None, None))(state, action, KEYS[0], {})
        torch.testing.assert_close((shown, reward), (obs[time + 1], rewards[time]), rtol=0, atol=1e-7)
        assert (ended == (time + 1 == len(actions))).all()
        assert env.observation_space.contains(shown[0].numpy())


def test_resets_draw_the_bit_and_the_balls_column_fairly():
    bits = first_episodes(frl.pure.memory_chain(3)).obs[:, 2]
    assert set(bits.tolist()) == {-1, 1} and abs(bits.mean()) < 0.1
    shares = first_episodes(frl.pure.catch()).obs[:, 0].mean(0)
    torch.testing.assert_close(shares, torch.full((5,), 0.2), rtol=0, atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deep_sea", "discounting_chain", "memory_chain", "catch"])
def test_the_laws_hold_past_the_end_of_an_episode(name):
    env = getattr(frl.pure, name)()
    testing.assert_environment_laws(env, steps=env.max_steps + 2)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("DeepSea", {"size": 0}, "size must be a whole number of at least 1"),
        ("DeepSea", {"size": 2.5}, "size must be a whole number"),
        ("DeepSea", {"size": 10**6}, "size can be at most 1,000"),
        ("DeepSea", {"sise": 4}, "Did you mean 'size'"),
        ("DeepSea", {"mapping_seed": None}, "mapping_seed must be"),
        ("DiscountingChain", {"mapping_seed": -1}, "mapping_seed must be"),
        ("MemoryChain", {"length": "long"}, "length must be a whole number"),
        ("Catch", {"size": 4}, "unknown argument of the environment 'size'"),
    ],
)
def test_bad_arguments_are_refused(name, kwargs, message):
    with pytest.raises(frl.InputError, match=message):
        resolved(f"frl/{name}-v0", kwargs)


def test_a_time_limit_goes_with_a_size():
    env = resolved("frl/DeepSea-v0", {"size": 4, "max_episode_steps": 2})
    assert (env.observation_space.shape, env.max_steps) == ((4, 4), 2)


def trained(out, env, **options):
    """By default no update is made, so the members' first weights decide their greedy actions."""
    options = {"steps": 4, "warmup": 4, "seeds": 8, "eval_episodes": 1, "quiet": True, **options}
    return frl.train(frl.Recipe("dqn", {"hidden": [4]}), env, out=out, replay_size=100, **options)


@pytest.mark.parametrize("argument", [pytest.param("env_kwargs", marks=pytest.mark.slow), "eval_env_kwargs"])
def test_a_compiled_program_is_not_reused_for_other_arguments(tmp_path, argument):
    # A sea of one cell pays 0.99 for one action and nothing for the other. The two seeds differ in which,
    # and neither the spaces nor the time limit tell them apart.
    def returns(seed):
        options = {"env_kwargs": {"size": 1}, argument: {"size": 1, "mapping_seed": seed}}
        options |= {"eval_env": "frl/DeepSea-v0"} if argument == "eval_env_kwargs" else {}
        return trained(tmp_path / str(seed), "frl/DeepSea-v0", **options).returns

    np.testing.assert_allclose(returns(0) + returns(1), 0.99, rtol=1e-6)


def test_an_eval_env_of_another_size_is_refused(tmp_path):
    with pytest.raises(frl.InputError, match="space"):
        trained(tmp_path, "frl/DeepSea-v0", env_kwargs={"size": 4}, eval_env="frl/DeepSea-v0")


def column(path, name):
    with path.open() as file:
        return {float(row[name]) for row in csv.DictReader(file) if row[name]}


@pytest.mark.slow
def test_a_resumed_run_keeps_its_length(tmp_path):
    options = {"env_kwargs": {"length": 2}, "batch_size": 2, "log_every": 6}
    whole = trained(tmp_path / "whole", "frl/MemoryChain-v0", steps=24, **options)
    trained(tmp_path / "parts", "frl/MemoryChain-v0", steps=12, **options)
    testing.assert_trees_close(frl.resume(tmp_path / "parts", steps=24, quiet=True).state, whole.state)
    assert column(tmp_path / "parts" / "metrics.csv", "episode_length") == {3}


@pytest.mark.slow
def test_a_sweep_gives_each_length_a_run(tmp_path):
    grid = {"static": {"env_kwargs": [{"length": 2}, {"length": 5}]}}
    options = {"steps": 6, "warmup": 6, "log_every": 6, "replay_size": 100, "eval_episodes": 1, "quiet": True}
    frl.sweep(frl.Recipe("dqn", {"hidden": [4]}), "frl/MemoryChain-v0", out=tmp_path, **grid, **options)
    lengths = [column(path, "episode_length") for path in tmp_path.rglob("metrics.csv")]
    assert sorted(map(sorted, lengths)) == [[3], [6]]
