import os

import pytest
import safetensors.torch
import torch

import functional_rl as frl
from functional_rl import checkpoint, tree


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_a_tree_comes_back_exactly(path):
    shared = torch.arange(6.0).view(2, 3)
    state = {
        "net": frl.Variables({"w": shared, "tied": shared, "t": shared.T}, {"a/b": torch.tensor(True)}),
        "rest": [frl.key(2**63), None, (), torch.ones(1).bfloat16().expand(3), torch.zeros(0, 2)],
    }
    checkpoint.save(str(path), state)
    like = tree.map(torch.zeros_like, state)
    loaded = checkpoint.load(path, like)
    torch.testing.assert_close(tree.named_leaves(loaded), tree.named_leaves(state), rtol=0, atol=0)
    assert isinstance(loaded["net"], frl.Variables) and loaded["rest"][1:3] == [None, ()]
    assert not any(leaf.any() for leaf in tree.leaves(like))


def test_safetensors_alone_reads_the_file(path):
    checkpoint.save(path, {"actor": frl.Variables({"0.weight": torch.ones(2, requires_grad=True)}, {})})
    torch.testing.assert_close(safetensors.torch.load_file(path), {"actor/params/0.weight": torch.ones(2)})


def test_a_loaded_tree_has_the_order_and_device_of_its_model(path):
    checkpoint.save(path, {"a": torch.tensor(1), "z": torch.tensor(2)})
    loaded = checkpoint.load(path, {"z": torch.tensor(0), "a": torch.tensor(0, device="meta")})
    assert list(loaded) == ["z", "a"] and loaded["z"] == 2 and loaded["a"].is_meta


def test_a_loaded_tree_outlives_its_file(path):
    checkpoint.save(path, torch.ones(2000))
    loaded = checkpoint.load(path, torch.zeros(2000))
    path.write_bytes(bytes(path.stat().st_size))
    assert loaded.sum() == 2000


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": torch.zeros(3)}, r"at w it has torch.float32 \[2\], and the state has torch.float32 \[3\]"),
        ({"w": torch.zeros(2).double()}, "the state has torch.float64"),
        ({"w": torch.zeros(2), "b": torch.zeros(1)}, "at b it has nothing"),
        ({}, "the state has nothing"),
        ({"w": 0.0}, "'w' is a float"),
    ],
)
def test_a_misfit_is_named(path, like, message):
    checkpoint.save(path, {"w": torch.zeros(2)})
    with pytest.raises(frl.InputError, match=message):
        checkpoint.load(path, like)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "cannot read"),
        (checkpoint.to_bytes({"w": torch.zeros(2)})[:-1], "cannot read"),
        (safetensors.torch.save({"w": torch.zeros(2)}), "did not write it"),
        (safetensors.torch.save({"w": torch.zeros(2)}, {"format": "pt"}), "did not write it"),
        (safetensors.torch.save({"w": torch.zeros(2)}, {"format": "99"}), "upgrade"),
    ],
    ids=["missing", "empty", "cut-short", "foreign", "foreign-with-format", "newer"],
)
def test_an_unreadable_file_is_named(path, content, message):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(frl.InputError, match=message):
        checkpoint.load(path, {"w": torch.zeros(2)})


@pytest.mark.parametrize(
    ("state", "message"),
    [({"step": 3}, "'step' is a int"), ({1: torch.ones(1), "1": torch.ones(1)}, "one path")],
)
def test_a_tree_that_would_not_come_back_is_refused(path, state, message):
    with pytest.raises(frl.InputError, match=message):
        checkpoint.save(path, state)
    assert not path.exists()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    checkpoint.save(path, torch.tensor(1))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        checkpoint.save(path, torch.tensor(2))
    assert checkpoint.load(path, torch.tensor(0)) == 1 and list(path.parent.iterdir()) == [path]
