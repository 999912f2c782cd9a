"""Writes the means that evosax reaches from our candidates: `python -m tests.evolution.evosax_steps`.

It needs the bench extra.
"""

import json
from importlib.metadata import version
from pathlib import Path

import torch

import functional_rl as frl

STORED = Path(__file__).with_suffix(".json")
START = {"bias": torch.tensor(0.5), "weight": torch.tensor([[1.0, -2.0], [0.0, 3.0]])}
SIGMA, LR, NAN = 0.3, 0.05, float("nan")
SCORES = torch.tensor([[3, -1, 40, 2, 0.5, 7], [1, 1, 5, 0, 5, 1], [NAN, 2, -3, 4, NAN, 2]])
OPTIMIZERS = {"sgd": frl.optim.sgd(), "adam": frl.optim.adam(), "adamw": frl.optim.adamw(weight_decay=0.1)}


def evosax_means(name):
    import optax
    from evosax.algorithms import Open_ES
    from jax.random import key

    optimizer = {"sgd": optax.sgd(LR), "adam": optax.adam(LR), "adamw": optax.adamw(LR, weight_decay=0.1)}
    start = frl.tree.map(torch.Tensor.numpy, START)
    theirs = Open_ES(6, start, optimizer=optimizer[name], std_schedule=optax.constant_schedule(SIGMA))
    state, ours = theirs.init(key(0), start, theirs.default_params), frl.OpenES(6)
    asking = ours.init(frl.key(0), START, sigma=SIGMA, lr=LR)
    for generation, scores in enumerate(SCORES):
        # Only the noise is ours: the candidates lie around evosax's own mean.
        mean = frl.tree.map(lambda x: torch.tensor(x.tolist()), theirs.get_mean(state))
        candidates = ours.ask(asking._replace(mean=mean, generation=torch.tensor(generation)))
        candidates = frl.tree.map(torch.Tensor.numpy, candidates)
        # evosax minimises.
        state, _ = theirs.tell(key(0), candidates, -scores.numpy(), state, theirs.default_params)
        yield state.mean.tolist()


if __name__ == "__main__":
    found = {"evosax": version("evosax"), **{name: list(evosax_means(name)) for name in OPTIMIZERS}}
    STORED.write_text(json.dumps(found) + "\n")
