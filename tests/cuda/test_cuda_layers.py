"""Convolutions, attention and recurrent layers on a GPU, and policies that leave one."""

import pytest
import torch
from gymnasium.spaces import Box
from torch.nn import functional
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random, tree
from functional_rl._base import memory
from tests.cuda import layers

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICE = "cuda"


def moved(tensors, device):
    return tree.map(lambda x: x.to(device), tensors)


@pytest.mark.parametrize("name", layers.LAYERS)
def test_an_ensemble_and_its_gradient_equal_the_cpus_and_repeat_exactly(name):
    fn, given = layers.case(name)
    compiled = frl.jit(fn)
    first, second = (moved(compiled(*moved(given, DEVICE)), "cpu") for _ in range(2))
    assert_close(first, fn(*given), rtol=1e-4, atol=1e-4)
    assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["masked attention", "transformer", "lstm"])
def test_an_ensemble_and_its_gradient_run_without_jit(name):
    fn, given = layers.case(name)
    assert_close(moved(fn(*moved(given, DEVICE)), "cpu"), fn(*given), rtol=1e-4, atol=1e-4)


def test_convolutions_and_products_keep_all_of_float32():
    """TF32 would round each input to 1."""

    def sums(x, weight):
        return functional.conv2d(x, weight), x.view(-1, 64) @ weight.view(64, -1)

    x, weight = torch.full((8, 64, 16, 16), 1 + 2**-12), torch.ones(64, 64, 3, 3)
    results = moved(frl.jit(sums)(x.to(DEVICE), weight.to(DEVICE)), "cpu")
    assert_close(results, sums(x, weight), rtol=5e-5, atol=0)


def test_a_graph_outlives_others_that_used_cublas():
    """Torch has 32 streams to hand out, so these graphs come round to the first one's."""
    x = random.normal(frl.key(0, DEVICE), (64, 4096)) / 8
    first = frl.jit(lambda x: x @ x.T)
    expected = first(x)
    for _ in range(33):
        frl.jit(lambda x: x @ x.T)(x)
    memory.free_bytes(torch.device(DEVICE))
    assert torch.equal(first(x), expected)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_a_policy_from_a_gpu_is_exported_for_the_cpu(tmp_path, suffix):
    space = Box(-9, 9, (3,))
    agent = frl.agents.td3(space, Box(0, 4, (2,)), hidden=(16,))
    state, obs = agent.init(frl.key(0, DEVICE)), random.normal(frl.key(1), (5, 3))
    path = tmp_path / f"policy{suffix}"
    if suffix == ".onnx":
        runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
        frl.export(agent, state, space, path)
        action = torch.from_numpy(runtime.InferenceSession(path).run(None, {"obs": obs.numpy()})[0])
    else:
        frl.export(agent, state, space, path)
        action = torch.export.load(path).module()(obs)
    assert_close(action, agent.act(state, obs.to(DEVICE)).cpu(), rtol=1e-4, atol=1e-4)
