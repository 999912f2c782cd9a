"""Short learning runs of every algorithm: 4 seeds, scored by their mean return at the last step."""

import argparse
import csv
import statistics
import tempfile
from pathlib import Path

from functional_rl import cli

_SMALL = "--hidden 64 64 --batch-size 64 --lr 1e-3"
_PENDULUM = f"--env Pendulum-v1 {_SMALL} --warmup 1000"
_DEEP_SEA = "--env benchmarks.tasks:DeepSea-v0 --steps 14000"
_OFFLINE = f"--env Pendulum-v1 --dataset DATASET --steps 20000 {_SMALL}"

# The arguments of `functional-rl train`, and the range that the mean return must end in.
RUNS = {
    **{x: (f"{x} {_PENDULUM} --steps 20000", -250, 0) for x in ("td3", "ddpg", "sac", "tqc", "crossq")},
    **{x: (f"{x} {_PENDULUM} --steps 6000", -250, 0) for x in ("redq", "droq")},
    "td3-replay": (f"td3 {_PENDULUM} --steps 20000 --prioritized --n-step 3 --replay-dir FOLDER", -250, 0),
    "td3-bfloat16": (f"td3 {_PENDULUM} --steps 20000 --bfloat16", -250, 0),
    "dqn": (
        "dqn --env CartPole-v1 --steps 100000 --num-envs 4 --batch-size 128 --lr 1e-3 --warmup 1000 "
        "--target-period 100 --epsilon-updates 4000 --n-step 3 --next-action double",
        400,
        500,
    ),
    "deep-sea": (f"bootstrapped-dqn {_DEEP_SEA}", 0.98, 1),
    "deep-sea-epsilon": (f"dqn {_DEEP_SEA} --lr 1e-3 --utd 1 --batch-size 128 --target-period 4", -1, 0.01),
    "pixels": (
        "dqn --env benchmarks.tasks:Catch-v0 --steps 10000 --frame-stack 2 --lr 1e-3 --utd 0.5 "
        "--target-period 100 --epsilon-updates 1500",
        0.9,
        1,
    ),
    "ppo": ("ppo --env CartPole-v1 --steps 100000", 450, 500),
    "ppo-pendulum": (
        "ppo --env Pendulum-v1 --steps 100000 --num-envs 4 --rollout-steps 1024 --gamma 0.9 --lr 1e-3 "
        "--exploration gsde",
        -250,
        0,
    ),
    "a2c": ("a2c --env CartPole-v1 --steps 300000 --num-envs 8 --anneal-lr", 400, 500),
    "reinforce": ("reinforce --env CartPole-v1 --steps 200000 --num-envs 4 --rollout-steps 250", 400, 500),
}
OFFLINE_RUNS = {
    **{x: (f"{x} {_OFFLINE}", -250, 0) for x in ("iql", "td3-bc")},
    "cql": (f"cql {_OFFLINE} --actor-lr 1e-3 --conservative-weight 1 --num-samples 3", -300, 0),
    **{x: (f"{x} {_OFFLINE}", -300, 0) for x in ("sac-n", "edac")},
}


def final_returns(arguments: str, folder: Path, dataset: str = "") -> list[float]:
    """Train, and return each seed's mean over 100 episodes."""
    places = {"FOLDER": str(folder), "DATASET": dataset}
    common = [
        "--seeds",
        "4",
        "--eval-episodes",
        "100",
        "--eval-every",
        "1000000",
        "--out",
        str(folder / "run"),
    ]
    cli.main(["train", *(places.get(word, word) for word in arguments.split()), *common])
    with (folder / "run" / "eval.csv").open() as file:
        return [float(row["return"]) for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS), help=", ".join(RUNS | OFFLINE_RUNS))
    parser.add_argument("--dataset", default="", help="d3rlpy's Pendulum replay set, for the offline runs")
    args = parser.parse_args()
    for name in args.names:
        arguments, low, high = (RUNS | OFFLINE_RUNS)[name]
        with tempfile.TemporaryDirectory() as folder:
            returns = final_returns(arguments, Path(folder), args.dataset)
        mean = statistics.mean(returns)
        verdict = "ok" if low <= mean <= high else "MISSED"
        print(
            f"{name}: mean {mean:.4g}, from {min(returns):.4g} to {max(returns):.4g}, {verdict}", flush=True
        )


if __name__ == "__main__":
    main()
