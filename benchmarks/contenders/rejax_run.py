"""Whole runs of rejax, with the networks, batches and update counts of `benchmarks.whole_runs`.

Usage: td3|ppo|pqn SEEDS STEPS. It prints the seconds after compiling, and the mean final return.
"""

import sys
import time

import jax
import rejax


def algorithm(name: str, steps: int) -> rejax.Algorithm:
    once = {
        "total_timesteps": steps,
        "eval_freq": steps,
        "skip_initial_evaluation": True,
        "learning_rate": 1e-3,
    }
    batches = {"num_envs": 16, "num_steps": 128, "num_epochs": 4, "num_minibatches": 8}
    if name == "pqn":
        return rejax.PQN.create(env="CartPole-v1", td_lambda=0.65, max_grad_norm=10, **batches, **once)
    if name == "ppo":
        return rejax.PPO.create(
            env="CartPole-v1", ent_coef=0.0, agent_kwargs={"activation": "tanh"}, **batches, **once
        )
    networks = {part: {"activation": "relu"} for part in ("actor_kwargs", "critic_kwargs")}
    replay = {"batch_size": 64, "fill_buffer": 1000, "buffer_size": steps}
    return rejax.TD3.create(
        env="Pendulum-v1", polyak=0.995, exploration_noise=0.2, **networks, **replay, **once
    )


if __name__ == "__main__":
    keys = jax.random.split(jax.random.PRNGKey(0), int(sys.argv[2]))
    runs = jax.jit(jax.vmap(algorithm(sys.argv[1], int(sys.argv[3])).train)).lower(keys).compile()
    start = time.perf_counter()
    returns = jax.block_until_ready(runs(keys))[1][1]
    print(time.perf_counter() - start, float(returns[:, -1].mean()))
