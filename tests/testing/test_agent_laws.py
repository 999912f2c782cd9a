"""A small agent that owes nothing to the library's recipes, with one fault planted at a time."""

import dataclasses
import re

import pytest
import torch
from gymnasium.spaces import Box

import functional_rl as frl
from functional_rl import testing

SPACE = Box(-1, 1, (3,))
SETTINGS = {"lr": frl.Setting(0.1), "noise": frl.Setting(0.2), "limit": frl.Setting(1000.0)}


def init(key, **given):
    key, weight_key = frl.split(key)
    weights = frl.random.normal(weight_key, (3,))
    settings = {name: torch.tensor(given.get(name, x.default)) for name, x in SETTINGS.items()}
    return {"online": weights, "target": weights.clone(), "key": key, "settings": settings}


def train_step(state, batch):
    key, noise_key = frl.split(state["key"])
    wanted = batch.reward + batch.next_obs @ state["target"] + frl.random.normal(noise_key)
    grads = torch.func.grad(lambda w: (batch.obs @ w - wanted).square().mean())(state["online"])
    online = state["online"] - state["settings"]["lr"] * grads.clamp(max=state["settings"]["limit"])
    return {**state, "online": online, "target": (state["target"] + online) / 2, "key": key}


def act(state, obs, key=None):
    noise = 0 if key is None else state["settings"]["noise"] * frl.random.normal(key, (len(obs),))
    return (obs @ state["online"] + noise)[:, None]


AGENT = frl.Agent(
    init, train_step, act, lambda s, carry, obs, key: (act(s, obs, key), (), carry), 1, SETTINGS
)


def after_step(change):
    def step(state, batch):
        new = train_step(state, batch)
        return {**new, **change(state, new)}

    return {"train_step": step}


def aliased_init(key, **given):
    state = init(key, **given)
    return {**state, "target": state["online"].detach()}


def rate_kept_in_python():
    kept = {}

    def keeping_init(key, **given):
        kept["lr"] = given.get("lr", 0.1)
        return init(key, **given)

    def step(state, batch):
        return train_step({**state, "settings": {**state["settings"], "lr": kept["lr"]}}, batch) | {
            "settings": state["settings"]
        }

    return {"init": keeping_init, "train_step": step}


def decay_kept_in_python():
    scale = 1.0

    def decay(old, new):
        nonlocal scale
        scale *= 0.9
        return {"online": new["online"] * scale}

    return after_step(decay)


class OverMembers(torch.autograd.Function):
    """An identity whose batching rule is given, to plant what plain code under vmap cannot do."""

    @staticmethod
    def forward(x, rule):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def vmap(info, in_dims, x, rule):
        return rule(x.movedim(in_dims[0], 0)), 0


def over_members(rule):
    return after_step(
        lambda old, new: {"online": old["online"] + OverMembers.apply(new["online"] - old["online"], rule)}
    )


FAULTS = {
    "in-place optimizer": (
        "pure",
        after_step(lambda old, new: {"online": old["online"].copy_(new["online"])}),
        "train_step is not pure:\n  it changes its argument state/online",
    ),
    "global generator": (
        "pure",
        {"init": lambda key: {**init(key), "online": torch.randn(3)}},
        "init is not pure:\n  it draws from torch's global generator",
    ),
    "division by zero": ("finite", after_step(lambda _, new: {"target": new["target"] / 0}), "state/target"),
    "aliased target": ("no_aliasing", {"init": aliased_init}, "online and target"),
    "aliased by a hard update": (
        "no_aliasing",
        after_step(lambda _, new: {"target": new["online"]}),
        "online and target",
    ),
    "late metric": ("stable_structure", after_step(lambda _, new: {"q": new["online"].sum()}), "q: got"),
    "stale rate": ("population_equals_loop", rate_kept_in_python(), "train_step/online: worst error"),
    "averaged over members": ("members_independent", over_members(lambda x: x / len(x)), "averaged over"),
    "key not advanced": ("fresh_noise", after_step(lambda old, _: {"key": old["key"]}), "keys of step 1"),
    "key ignored": (
        "fresh_noise",
        {"act": lambda state, obs, key=None: act(state, obs, frl.key(0))},
        "exploration is frozen",
    ),
    "dead setting": (
        "settings_have_effect",
        {"settings": {**SETTINGS, "decay": frl.Setting(0.5, high=1.0)}},
        "exploring:\n  decay: 0.5, 0.25, 0, 0.0005, 1 all give the same result",
    ),
    "CPU constant": (
        "follows_device",
        after_step(lambda _, new: {"online": new["online"] * torch.ones(3)}),
        "a tensor without a device",
    ),
    "CPU result": (
        "follows_device",
        after_step(lambda *_: {"target": torch.ones(3)}),
        "state/target: on cpu",
    ),
    "loop over members": (
        "constant_graph_size",
        over_members(lambda x: torch.stack(list(x))),
        "it loops over members",
    ),
    "stale decay": ("compiled_equals_eager", decay_kept_in_python(), "Compiling freezes Python values"),
}


def test_a_right_agent_obeys_every_law():
    testing.assert_agent_laws(AGENT, SPACE)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_breaks_its_law(fault):
    law, changes, words = FAULTS[fault]
    with pytest.raises(AssertionError, match=f"(?s)breaks the law '{law}'.*{re.escape(words)}"):
        testing.assert_agent_laws(dataclasses.replace(AGENT, **changes), SPACE, law)


def test_every_law_has_a_planted_fault():
    assert {law for law, _, _ in FAULTS.values()} == set(testing.AGENT_LAWS)


def test_an_unknown_law_is_refused():
    with pytest.raises(frl.InputError, match="Did you mean 'fresh_noise'"):
        testing.assert_agent_laws(AGENT, SPACE, "fresh-noise")
