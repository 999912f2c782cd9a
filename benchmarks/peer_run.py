"""One whole run of Stable-Baselines3 or SBX, with evaluations like those of `functional-rl train`."""

import argparse
import csv
import importlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise


def build(args: argparse.Namespace) -> Any:
    library, env = importlib.import_module(args.library), gym.make(args.env)
    if args.algorithm == "ppo":
        return library.PPO("MlpPolicy", env, seed=args.seed, device="cpu")
    shape = env.action_space.shape
    return library.TD3(
        "MlpPolicy",
        env,
        learning_rate=args.lr,
        learning_starts=args.warmup,
        batch_size=args.batch_size,
        buffer_size=args.steps,
        train_freq=args.train_every,
        gradient_steps=args.train_every,
        action_noise=NormalActionNoise(np.zeros(shape), np.full(shape, args.exploration_noise)),
        target_policy_noise=args.target_noise,
        target_noise_clip=args.target_noise_clip,
        policy_kwargs={"net_arch": args.hidden},
        seed=args.seed,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["stable_baselines3", "sbx"])
    parser.add_argument("algorithm", choices=["td3", "ppo"])
    parser.add_argument("--env", required=True)
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 256])
    counts = {"steps": 0, "seed": 0, "warmup": 0, "batch-size": 256, "eval-every": 5000, "train-every": 1}
    numbers = {"lr": 3e-4, "exploration-noise": 0.1, "target-noise": 0.2, "target-noise-clip": 0.5}
    for name, default in {**counts, **numbers}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    model, test_envs = build(args), make_vec_env(args.env, 10)
    with args.out.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["seed", "step", "return"])
        for step in range(args.eval_every, args.steps + 1, args.eval_every):
            model.learn(step - model.num_timesteps, reset_num_timesteps=False)
            test_envs.seed(1_000_000 + 10 * args.seed)
            writer.writerow([args.seed, step, evaluate_policy(model, test_envs, 10)[0]])


if __name__ == "__main__":
    main()
