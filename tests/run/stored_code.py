"""The user's code that stored folders name. It must never change, since they record how it behaves.

`python -m tests.run.stored_code FOLDER KIND ...` made those folders, under the release of their format.
"""

import sys
from pathlib import Path

import numpy as np
from torch import nn

import functional_rl as frl
from tests.run.toys import WALK, Walk, columns, stopped, train


def squashed_twice(observation_space, action_space):
    actor = frl.from_module(lambda: nn.Sequential(nn.Linear(2, 1), nn.Tanh()))
    return frl.agents.ddpg(observation_space, action_space, hidden=(2,), actor=actor)


def own_sac(observation_space, action_space):
    def actor():
        return nn.Sequential(nn.Linear(2, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 2))

    parts = {"actor": frl.from_module(actor), "critic_loss": frl.ops.huber}
    return frl.agents.sac(observation_space, action_space, hidden=(2,), **parts)


def own_ppo(observation_space, action_space):
    return frl.agents.ppo(observation_space, action_space, hidden=(2,), epochs=2)


def remote(api_key):
    return Walk()


class OwnReplay(frl.data.Replay):
    pass


def unflagged():
    """A data set without time-outs, whose next observations have a name that format 2 did not read."""
    found = columns()
    found["next_obs"] = -found.pop("next_observations")
    return found


def make(out, kind):
    ddpg, loop = frl.Recipe("ddpg", {"hidden": [2]}), {"warmup": 8, "batch_size": 2}
    name, timing = "tests.run.stored_code", {"steps": 16, "checkpoint_every": 10}
    if kind == "sweep":
        quick = {"eval_episodes": 1, "jit": False, "quiet": True, "wrappers": ["ClipReward", "min_reward=0"]}
        return frl.sweep(ddpg, WALK, out=out, static={"n_step": [1, 2]}, **timing, **loop, **quick)
    if kind == "unflagged":
        np.savez(out.with_suffix(".npz"), **unflagged())
        return train(out, frl.Recipe("bc", {"hidden": [2]}), dataset=out.with_suffix(".npz"), **timing)
    agent, env, own = {
        "overlap": (ddpg, WALK, {"overlap": 2, **loop}),
        "own-replay": (ddpg, WALK, {"replay": f"{name}:OwnReplay", **loop}),
        "squashed-twice": (frl.Recipe(f"{name}:squashed_twice"), WALK, loop),
        "own-sac": (
            frl.Recipe(f"{name}:own_sac"),
            f"{name}:remote",
            {"env_kwargs": {"api_key": "none"}, **loop},
        ),
        "own-ppo": (frl.Recipe(f"{name}:own_ppo"), "tests.pure.toys:SLIDE", {"rollout_steps": 4}),
    }[kind]
    with stopped(14):
        train(out, agent, env, **timing, **own)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        make(Path(sys.argv[1], each), each)
        for extra in [*Path(sys.argv[1]).rglob(".lock"), *Path(sys.argv[1]).glob("*.npz")]:
            extra.unlink()
