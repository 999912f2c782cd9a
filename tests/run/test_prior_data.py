"""A data set beside the replay."""

import dataclasses

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, OfflineToOnlineReplayBuffer, ReplayBuffer

import functional_rl as frl
from tests.pure.toys import NAME, SLIDE
from tests.run.toys import WALK, Crash, columns, results, stopped, toy, train

# No step of the toy environments earns more than 0.
DATA = {**columns(), "rewards": np.arange(1.0, 41)}


def noting(seen):
    def train_step(state, batch):
        seen.append(torch.func.debug_unwrap(batch.reward).clone())
        return state

    explore = toy().explore
    return dataclasses.replace(
        toy(updates_per_call=3), train_step=train_step, explore=lambda *x: (explore(*x)[0], (), x[1])
    )


@pytest.mark.parametrize(("env", "options"), [(WALK, {}), (NAME, {}), (WALK, {"overlap": 2})])
def test_half_of_every_minibatch_is_from_the_data_set_as_in_torchrl(tmp_path, env, options):
    seen = []
    train(tmp_path, noting(seen), env, dataset=DATA, dataset_share=0.5, batch_size=10, utd=3, **options)
    offline = ReplayBuffer(storage=LazyTensorStorage(40))
    offline.extend(TensorDict({"reward": torch.tensor(DATA["rewards"])}, [40]))
    theirs = OfflineToOnlineReplayBuffer(offline, online_capacity=10, batch_size=10)
    theirs.extend(TensorDict({"reward": -torch.ones(10).double()}, [10]))
    rewards = torch.stack(seen[1:])  # The first batch is the made-up one that behaviour is recorded on.
    assert ((rewards > 0).sum(-1) == (theirs.sample()["reward"] > 0).sum()).all()
    assert rewards[rewards > 0].unique().tolist() == DATA["rewards"].tolist()
    assert not torch.equal(rewards[-1, 0, :, :5], rewards[-1, 1, :, :5])


def test_the_pure_loop_takes_a_data_set():
    seen = []
    loop = frl.pure.Loop(noting(seen), SLIDE, batch_size=4, dataset=frl.data.load_dataset(DATA))
    loop.train(loop.init(frl.split(frl.key(0), 2)), 3)
    assert (seen[0] > 0).sum(-1).tolist() == [[2] * 3] * 2


def test_rlpd_is_redq_with_layer_norm():
    spaces, few = (SLIDE.observation_space, SLIDE.action_space), {"hidden": (4,), "policy_delay": 2}
    rlpd = frl.agents.rlpd(*spaces, **few)
    redq = frl.agents.redq(*spaces, critic=frl.nets.mlp(3, (4,), 1, layer_norm=True), **few)
    state = rlpd.init(frl.key(0))
    batch = frl.testing.sample_batch(rlpd, state, spaces[0], frl.key(0))
    expected = redq.train_step(redq.init(frl.key(0), target_entropy=-0.5), batch)
    frl.testing.assert_trees_equal(rlpd.train_step(state, batch), expected)


@pytest.mark.parametrize("name", ["rlpd", "bc"])
def test_a_run_resumes_exactly(tmp_path, name):
    np.savez(tmp_path / "data.npz", **DATA)
    recipe = frl.Recipe(name, {"hidden": [4], **({"policy_delay": 2} if name == "rlpd" else {})})
    options = {
        "dataset": tmp_path / "data.npz",
        "batch_size": 4,
        **({"warmup": 8, "utd": 0.5} if name == "rlpd" else {}),
    }
    assert train(tmp_path / "whole", recipe, **options).state.step.all()
    with stopped(18, Crash):
        train(tmp_path / "pieces", recipe, **options)
    frl.resume(tmp_path / "pieces", quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_share": 0.5}, "needs a data set"),
        ({"dataset": DATA}, "takes no data set"),
        ({"dataset": DATA, "dataset_share": 1}, "below 1"),
        ({"dataset": DATA, "dataset_share": 0.01}, "one kind only"),
    ],
)
def test_what_cannot_be_mixed_is_refused(tmp_path, options, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path, frl.Recipe("ddpg", {"hidden": [2]}), warmup=4, batch_size=4, **options)
    assert not list(tmp_path.iterdir())


def test_rlpd_without_data_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no data set is given"):
        train(tmp_path, frl.Recipe("rlpd", {"hidden": [2]}), steps=2, warmup=1, batch_size=2)
