import functools
import math

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl.core import settings

KNOWN = {
    "lr": frl.Setting(0.5),
    "tau": frl.Setting(0.25, high=1.0, help="the online share", suspicious_above=0.5),
}


@frl.declare(metrics=["loss"], lr=KNOWN["lr"])
def inner():
    pass


def test_defaults_are_filled_in_as_float32_scalars():
    expected = {"lr": torch.tensor(0.5), "tau": torch.tensor(0.0)}
    torch.testing.assert_close(settings.resolve(KNOWN, {"tau": 0}), expected)


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2.0), torch.tensor(2.0).double()])
def test_any_kind_of_number_is_taken(value):
    torch.testing.assert_close(settings.resolve(KNOWN, {"lr": value})["lr"], torch.tensor(2.0))


@pytest.mark.parametrize(
    ("name", "value"), [("lr", -1e-9), ("lr", math.inf), ("lr", math.nan), ("lr", 1e39), ("tau", 1.001)]
)
def test_a_value_out_of_range_is_named(name, value):
    with pytest.raises(frl.InputError, match=f"{name} must be finite and in"):
        settings.resolve(KNOWN, {name: value})


@pytest.mark.parametrize("value", [[0.1, 0.2], torch.ones(2), np.ones(2), None, "fast", 10**400])
def test_anything_but_one_number_is_refused(value):
    with pytest.raises(frl.InputError, match="lr must be one number"):
        settings.resolve(KNOWN, {"lr": value})


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(frl.InputError, match=r"unknown setting 'tua'\. Did you mean 'tau'\? .*lr, tau"):
        settings.resolve(KNOWN, {"tua": 0.1})


def test_a_suspicious_value_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="tau=1 .* the online share"):
        assert settings.resolve(KNOWN, {"tau": 1})["tau"] == 1


def test_declarations_carry_over_from_parts():
    outer = frl.declare(inner, print, None, metrics=["q", "loss"], tau=KNOWN["tau"])(lambda: None)
    assert settings.declared(outer) == (KNOWN, ("loss", "q"), (), {}, ())
    assert settings.declared(inner) == ({"lr": KNOWN["lr"]}, ("loss",), (), {}, ())


def test_a_function_overrides_the_setting_of_its_part():
    outer = frl.declare(inner, lr=frl.Setting(9.0))(lambda: None)
    assert settings.declared(outer).settings["lr"].default == 9


def test_a_partial_keeps_its_functions_declarations():
    assert settings.declared(functools.partial(inner)) == settings.declared(inner)


def test_one_metric_may_be_given_as_a_string():
    assert settings.declared(frl.declare(metrics="loss")(lambda: None)).metrics == ("loss",)


def test_a_bare_number_is_no_declaration():
    with pytest.raises(frl.InputError, match=r"alpha=frl\.Setting"):
        frl.declare(alpha=0.1)
