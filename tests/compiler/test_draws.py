"""jit refuses a draw that its trace would freeze, and no other."""

import copy
import cProfile
import dataclasses
import importlib
import os
import pickle
import random
import secrets
import sys
import tempfile
import threading
import traceback
import uuid
from os import urandom
from random import random as uniform

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.random import normal

import functional_rl as frl
from tests.pure.toys import SLIDE
from tests.run.toys import train

X = torch.zeros(())
GENERATOR, LEGACY, OWN = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
BITS, SYSTEM = np.random.PCG64(0), random.SystemRandom()
NESTED_SPACE = spaces.Dict({"a": spaces.Tuple([spaces.Discrete(9)])}, seed=0)

DRAWS = {
    "np.random": lambda: np.random.normal(),
    "imported from np.random": lambda: normal(),
    "a shuffle": lambda: np.random.permutation(4)[0],
    "a Generator": lambda: GENERATOR.integers(9),
    "a RandomState": lambda: LEGACY.rand(),
    "a new Generator": lambda: np.random.default_rng().normal(),
    "a new RandomState": lambda: np.random.RandomState().normal(),
    "random": lambda: random.random(),
    "random.choice": lambda: random.choice([1, 2]),
    "imported from random": lambda: uniform(),
    "a Random": lambda: OWN.uniform(0, 1),
    "a new Random": lambda: random.Random().random(),
    "SystemRandom": lambda: SYSTEM.random(),
    "os.urandom": lambda: os.urandom(1)[0],
    "imported from os": lambda: urandom(1)[0],
    "secrets": lambda: secrets.randbelow(9),
    "uuid4": lambda: uuid.uuid4().int % 9,
    "a space": lambda: NESTED_SPACE.sample()["a"][0],
    "a new space": lambda: spaces.Discrete(9).sample(),
}
CONSTANTS = {
    "Generator": lambda: np.random.default_rng(1).normal(),
    "spawned": lambda: np.random.default_rng(1).spawn(1)[0].normal(),
    "copied": lambda: copy.deepcopy(np.random.default_rng(1)).normal(),
    "RandomState": lambda: np.random.RandomState(1).normal(),
    "Random": lambda: sum(own.gauss() for own in [random.Random(1)] * 2),
    "space": lambda: spaces.Discrete(9, seed=1).sample(),
    "a draw in a branch not taken": lambda: 1.0 if X is not None else GENERATOR.normal() + uniform(),
    "a temporary file": lambda: tempfile.TemporaryDirectory().cleanup() or 1.0,
}


def adding(draw):
    return frl.jit(lambda x: x + float(draw()))


def assert_refused(draw):
    with pytest.raises(frl.InputError, match=r"draws from .* use frl\.random") as caught:
        adding(draw)(X)
    return caught.value


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_refused_at_its_line(name):
    frames = traceback.extract_tb(assert_refused(DRAWS[name]).__traceback__)
    assert [x.lineno for x in frames if x.filename == __file__][-1] == DRAWS[name].__code__.co_firstlineno


@pytest.mark.parametrize("draw", [lambda: BITS.random_raw(), lambda: GENERATOR.spawn(1)[0].normal()])
def test_a_use_of_a_generator_that_takes_no_lock_is_refused(draw):
    assert_refused(draw)


@pytest.mark.parametrize("generator", [random.Random(0), np.random.RandomState(0)], ids=["Python", "NumPy"])
def test_the_spare_normal_number_of_an_earlier_draw_is_refused(generator):
    draw = getattr(generator, "gauss", None) or generator.normal
    draw()
    assert_refused(draw)


def test_scipys_draws_are_refused():
    stats = pytest.importorskip("scipy.stats")
    frozen = stats.norm()
    frozen.random_state = np.random.default_rng(0)
    assert_refused(lambda: stats.norm.rvs())
    assert_refused(lambda: frozen.rvs())
    assert adding(lambda: stats.norm.rvs(random_state=1))(X) == stats.norm.rvs(random_state=1)


def test_a_refusal_that_the_function_catches_stands():
    def draw():
        try:
            return random.random()
        except ValueError:
            return 0.0

    assert_refused(draw)


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_generator_that_the_function_seeds_gives_a_constant(name):
    assert adding(CONSTANTS[name])(X) == float(CONSTANTS[name]())


def test_another_thread_may_draw_meanwhile():
    drawn = []

    def waits():
        thread = threading.Thread(target=lambda: drawn.extend(draw() for draw in DRAWS.values()))
        thread.start()
        thread.join()
        return 1.0

    assert adding(waits)(X) == 1 and len(drawn) == len(DRAWS)


def test_a_module_may_draw_while_it_is_imported(tmp_path, monkeypatch):
    source = "import numpy, uuid\nfrom random import random\nONE = 1 + 0 * (random() + numpy.random.rand())\n"
    (tmp_path / "drawing.py").write_text(
        source + "NAME, GENERATOR = uuid.uuid4(), numpy.random.default_rng()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert adding(lambda: importlib.import_module("drawing").ONE)(X) == 1
    module = sys.modules.pop("drawing")
    assert 0 <= module.random() < 1
    assert_refused(module.random)


def test_a_trace_leaves_the_generators_as_they_were():
    def states():
        return pickle.dumps((GENERATOR, LEGACY, OWN, random.getstate(), np.random.get_state()))

    while not LEGACY.get_state(legacy=False)["has_gauss"]:
        LEGACY.normal()
    before, functions = states(), (os.urandom, random.random, open, dict(vars(random.Random)))
    twin = copy.deepcopy(GENERATOR)
    assert_refused(lambda: GENERATOR.normal() + LEGACY.normal() + OWN.random())
    assert states() == before and functions == (os.urandom, random.random, open, dict(vars(random.Random)))
    assert GENERATOR.normal() == twin.normal() and GENERATOR.bit_generator.state == twin.bit_generator.state


def test_a_profiler_goes_on_after_a_trace_that_needed_its_hook():
    with cProfile.Profile() as profile:
        assert_refused(DRAWS["imported from random"])
        assert sys.getprofile() is profile


def test_naming_a_module_of_generators_does_not_slow_the_trace_with_a_profiler():
    profilers = []
    frl.jit(lambda key: profilers.append(sys.getprofile()) or frl.random.normal(key))(frl.key(0))
    assert profilers == [sys.getprofile()]


def test_a_generator_inside_a_network_is_refused():
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self._generator = np.random.default_rng(0)

        def forward(self, x):
            return x + self._generator.normal()

    net = frl.from_module(Noisy)
    with pytest.raises(frl.InputError, match="draws from a NumPy generator"):
        frl.jit(net.apply)(net.init(frl.key(0)), X)


def test_a_run_refuses_a_pure_environment_that_draws(tmp_path):
    def step(state, action, key, settings):
        return SLIDE.step(state + GENERATOR.normal(), action, key, settings)

    with pytest.raises(frl.InputError, match="draws from a NumPy generator"):
        train(tmp_path, env=dataclasses.replace(SLIDE, step=step), jit=True)


def test_a_run_refuses_a_loss_that_draws(tmp_path):
    def noisy(prediction, target):
        return (prediction - target - random.gauss(0, 1)).square()

    agent = frl.agents.ddpg(SLIDE.observation_space, SLIDE.action_space, hidden=(4,), critic_loss=noisy)
    with pytest.raises(frl.InputError, match="draws from a generator of Python's"):
        train(tmp_path, agent, SLIDE, jit=True, warmup=4, batch_size=2)
