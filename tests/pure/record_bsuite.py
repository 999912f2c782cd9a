"""Records episodes of bsuite's environments in bsuite_episodes.json, for test_abilities.py.

bsuite is by DeepMind (https://github.com/google-deepmind/bsuite, Apache-2.0). In an environment of its own:

    pip install --no-deps bsuite==0.3.6 dm_env dm-tree numpy absl-py attrs wrapt
    python tests/pure/record_bsuite.py
"""

import importlib
import importlib.metadata
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np

# The package's own __init__ imports every experiment and its needs, so it is registered but not run.
sys.modules["bsuite"] = importlib.util.module_from_spec(importlib.util.find_spec("bsuite"))
DeepSea, DiscountingChain, MemoryChain, Catch = (
    getattr(importlib.import_module(f"bsuite.environments.{module}"), name)
    for module, name in {
        "deep_sea": "DeepSea",
        "discounting_chain": "DiscountingChain",
        "memory_chain": "MemoryChain",
        "catch": "Catch",
    }.items()
)
RANDOM = np.random.RandomState(0)


def written(observation):
    """Of a board, the flat places of its ones; of a row, its numbers."""
    if len(observation) == 1:
        return [float(str(x)) for x in observation[0]]
    assert set(observation.ravel()) <= {0, 1}
    return np.flatnonzero(observation).tolist()


def episode(env, choose=lambda step: None):
    """Random actions, except where `choose` names one. The episode ends by termination."""
    time = env.reset()
    found = {"obs": [written(time.observation)], "actions": [], "rewards": []}
    while not time.last():
        chosen = choose(len(found["actions"]))
        action = int(RANDOM.randint(env.action_spec().num_values) if chosen is None else chosen)
        time = env.step(action)
        assert time.discount == (not time.last())
        found["obs"].append(written(time.observation))
        found["actions"].append(action)
        found["rewards"].append(float(time.reward))
    return found


def dives(size, seed):
    """For each row, a dive that keeps to the diagonal down to it; the last finds the treasure."""
    env = DeepSea(size, mapping_seed=seed)
    right = env._action_mapping.diagonal()
    return [episode(env, dict(enumerate(right[:depth])).get) for depth in range(size + 1)]


def chains(seed, firsts):
    return [episode(DiscountingChain(seed), {0: first}.get) for first in firsts]


def repeated(env, count):
    return [episode(env) for _ in range(count)]


CASES = [
    ("DeepSea", {}, dives(10, 42)),
    ("DeepSea", {"size": 14}, dives(14, 42)),
    ("DeepSea", {"size": 3, "mapping_seed": 7}, dives(3, 7)),
    ("DiscountingChain", {}, chains(3, range(5))),
    ("DiscountingChain", {"mapping_seed": 9}, chains(9, [3, 4])),
    ("MemoryChain", {}, repeated(MemoryChain(10, seed=0), 12)),
    ("MemoryChain", {"length": 1}, repeated(MemoryChain(1, seed=1), 12)),
    ("Catch", {}, repeated(Catch(seed=0), 30)),
]
version = importlib.metadata.version("bsuite")
credit = f"Played by record_bsuite.py in DeepMind's bsuite {version} (Osband et al., 2020; Apache-2.0)."
cases = [{"id": f"frl/{name}-v0", "kwargs": kwargs, "episodes": x} for name, kwargs, x in CASES]
text = json.dumps({"credit": credit, "cases": cases}, separators=(",", ":"))
Path(__file__).with_name("bsuite_episodes.json").write_text(text + "\n")
