import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import nn

import functional_rl as frl
from functional_rl import agents
from functional_rl._base import torch_internals
from functional_rl.experiments.exporting import named_inputs
from functional_rl.spaces import Observations

VECTOR, FAR = Box(-3, 3, (3,)), Box(99, 101, (3,), np.float64)
IMAGE = Box(0, 255, (8, 8, 3), np.uint8)
MIXED = Dict(z=FAR, cell=Discrete(3, start=-1), camera=IMAGE, pair=Tuple((VECTOR, Discrete(2))))  # Unsorted.
TORQUES = Box(np.float32([0, -3, 2]), np.float32([1, 5, 2]))
CHOICES = Discrete(4, start=1)
SMALL = {"hidden": (8,)}


def layers():
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU(True), nn.LayerNorm(8), nn.Linear(8, 2)
    )


def normalized(recipe):
    return lambda space, *rest, **named: agents.normalize_observations(recipe(space, *rest, **named), space)


POLICIES = {
    "sac-dict": (normalized(agents.sac), MIXED, Box(-2, 2, (2, 2), np.float64), SMALL),
    "dqn-image": (agents.dqn, IMAGE, Discrete(16), {"hidden": (32,)}),
    "module": (agents.td3, VECTOR, TORQUES, {"actor": frl.from_module(layers), **SMALL}),
    "td3-near-100": (normalized(agents.td3), FAR, TORQUES, SMALL),
    "crossq": (agents.crossq, VECTOR, TORQUES, SMALL),
    "bootstrapped-dqn": (agents.bootstrapped_dqn, VECTOR, CHOICES, {"num_critics": 3, **SMALL}),
    "ppo-discrete": (agents.ppo, Discrete(9, start=2), CHOICES, SMALL),
    "ppo-unbounded": (agents.ppo, Tuple((VECTOR, Box(-1, 1, ()))), Box(-np.inf, np.inf, (2,)), SMALL),
    "ppo": (agents.ppo, VECTOR, TORQUES, SMALL),
    "td3-bc": (agents.td3_bc, FAR, TORQUES, SMALL),
    "iql": (agents.iql, VECTOR, TORQUES, SMALL),
}
QUICK = list(POLICIES)[:3]

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules.update(functional_rl=None, gymnasium=None)
import onnxruntime, torch

errors = {}
for name in sys.argv[1:]:
    module = torch.load(f"{name}.module", weights_only=False)
    program = torch.export.load(f"{name}.pt2").module()
    session = onnxruntime.InferenceSession(f"{name}.onnx", providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape[0] == "batch"
    for obs, feed, wanted in torch.load(f"{name}.cases"):
        [onnx] = session.run(["action"], {key: x.numpy() for key, x in feed.items()})
        for form, got in {"module": module(obs), "pt2": program(obs), "onnx": torch.tensor(onnx)}.items():
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (name, form)
            errors.setdefault(f"{name} {form}", []).append(float((got - wanted).abs().max()))
print(json.dumps(errors))
"""


def observations(space, count):
    def draw(leaf):
        leaf.seed(count)
        rows = torch.tensor(np.array([leaf.sample() for _ in range(count)]))
        # Noise looks all alike to a convolution, so keep only a corner's bright channels.
        return rows * (rows[:, :1, :1] > 127) if leaf is IMAGE else rows

    return Observations(space).map(draw)


def trained(name):
    """An agent whose weights and statistics have all left their first values."""
    recipe, space, actions, arguments = POLICIES[name]
    agent = recipe(space, actions, **arguments)
    state, noise = agent.init(frl.key(1)), torch.Generator().manual_seed(0)

    def shake(x):
        scale = 3 if x.ndim > 2 else 1  # Or a deep Q-network's biases alone would choose the action.
        return scale * x * (0.5 + torch.rand(x.shape, generator=noise)) + 1e-3 if x.is_floating_point() else x

    state, obs = state._replace(variables=frl.tree.map(shake, state.variables)), observations(space, 32)
    if agent.observe:
        rows = frl.Transition(obs, agent.act(state, obs), torch.zeros(32), torch.zeros(32).bool(), obs)
        state = agent.observe(state, rows)
    return agent, state, space


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(list(POLICIES)[len(QUICK) :], marks=pytest.mark.slow)], ids=["some", "rest"]
)
def test_every_form_gives_the_agents_actions_without_the_package(names, tmp_path):
    for name in names:
        agent, state, space = trained(name)
        torch.save(frl.export(agent, state, space, tmp_path / f"{name}.pt2"), tmp_path / f"{name}.module")
        frl.export(agent, state, space, tmp_path / f"{name}.onnx")
        batches = [observations(space, count) for count in (1, 2, 3, 200)]
        cases = [(obs, named_inputs({"obs": obs}), agent.act(state, obs)) for obs in batches]
        assert len(cases[-1][2].unique(dim=0)) > 1, (
            f"{name} ignores its observation, which would prove little"
        )
        torch.save(cases, tmp_path / f"{name}.cases")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE, *names], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    print({name: max(each) for name, each in errors.items()})
    assert len(errors) == 3 * len(names)
    assert all(error <= 1e-5 for each in errors.values() for error in each), errors


def test_it_holds_copies_of_one_members_actor_and_nothing_else():
    agent = agents.td3(VECTOR, TORQUES, **SMALL)
    states = frl.population(agent).init(frl.split(frl.key(0), 3))
    state, obs = frl.tree.take(states, 1), observations(VECTOR, 5)
    policy, wanted = frl.export(agent, state, VECTOR), agent.act(state, obs)
    weights = {name: x for name, x in policy.state_dict().items() if not name.startswith("constant")}
    assert all(name.startswith("variables_actor") for name in weights)
    assert sum(x.untyped_storage().nbytes() for x in weights.values()) == 4 * (3 * 8 + 8 + 8 * 2 + 2)
    frl.tree.map(torch.Tensor.zero_, states)
    assert torch.equal(policy.train()(obs.double()), wanted)
    with pytest.raises(AssertionError, match=r"obs must have shape \[N, 3\]"):
        policy(obs[0])
    with pytest.raises(frl.InputError, match="population's state"):
        frl.export(agent, states, VECTOR)


def test_any_state_will_do():
    agent = frl.Agent(None, None, lambda state, obs: obs["b"] @ state["a.b"] - state["a_b"], None, 1)
    state, space = (
        {"a_b": torch.ones(2), "a.b": torch.ones(3, 2), "unused": torch.ones(7)},
        Dict(b=VECTOR, a=FAR),
    )
    policy, obs = frl.export(agent, state, space), observations(space, 1)
    assert torch.equal(policy(obs), agent.act(state, obs))
    assert len(policy.state_dict()) == 2


@pytest.mark.parametrize("act", [lambda _, x: x.view(len(x), -1), lambda _, x: x if x.sum() > 0 else -x])
def test_a_policy_that_cannot_be_traced_is_refused(act, tmp_path):
    with pytest.raises(frl.InputError, match=r"x.shape\[0\], not len\(x\)"):
        frl.export(frl.Agent(None, None, act, None, 1), {}, VECTOR, tmp_path / "policy.pt2")
    assert not list(tmp_path.iterdir())


def test_a_diverged_member_or_the_wrong_space_is_refused():
    agent, state, space = trained("crossq")
    with pytest.raises(frl.InputError, match="obs must have shape"):
        frl.export(agent, state, Box(0, 1, (4,)))
    state.variables["actor"].params["0.bias"][0] = torch.nan
    with pytest.raises(frl.InputError, match="diverged"):
        frl.export(agent, state, space)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("old.pt2", "exists"),
        ("a.pt", ".pt2 or .onnx"),
        ("no/a.pt2", "no folder"),
        ("a.onnx", "pip install onnx"),
    ],
)
def test_a_bad_destination_is_refused_before_any_work(name, message, tmp_path, monkeypatch):
    (tmp_path / "old.pt2").write_text("kept")
    export = frl.export
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(frl.InputError, match=message):
        export(None, None, VECTOR, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_torch_still_checks_dtypes_in_the_way_that_is_undone():
    class Cast(nn.Module):
        def forward(self, x):
            return x.float()

    program, doubles = torch.export.export(Cast(), (torch.ones(2),)), torch.ones(2).double()
    with pytest.raises(RuntimeError, match="dtype"):
        program.module()(doubles)
    torch_internals.drop_dtype_checks(program.graph_module)
    assert program.module()(doubles).dtype == torch.float32
