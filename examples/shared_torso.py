"""PPO with one torso for both heads, which also logs how often its ratio is clipped."""

import torch

import functional_rl as frl


@frl.declare(frl.phases.clipped_objective, metrics=["clip_fraction"])
def objective(log_prob, old_log_prob, advantage, state):
    clipped = ((log_prob - old_log_prob).exp() - 1).abs() > state.settings["clip_range"]
    return frl.phases.clipped_objective(log_prob, old_log_prob, advantage, state), {"clip_fraction": clipped}


def two_heads(calls, obs):
    features = torch.tanh(calls["torso"](obs))
    return calls["actor"](features), calls["value"](features)


def ppo(observation_space, action_space, *, width: int = 64):
    torso = frl.nets.default_network(frl.spaces.Observations(observation_space), [width], width)
    size = frl.spaces.actions_of(action_space).size
    parts = {"torso": torso, "actor": frl.nets.mlp(width, [], size), "value": frl.nets.mlp(width, [], 1)}
    network = frl.nets.combine(parts, two_heads)
    return frl.agents.ppo(observation_space, action_space, network=network, actor_objective=objective)


if __name__ == "__main__":
    # In earnest: functional-rl train shared_torso:ppo --env CartPole-v1 --steps 100000 --out runs/torso
    import tempfile

    import gymnasium as gym

    env, short = (
        gym.make("CartPole-v1"),
        {"steps": 128, "rollout_steps": 128, "eval_episodes": 1, "jit": False},
    )
    with tempfile.TemporaryDirectory() as out:
        agent = ppo(env.observation_space, env.action_space)
        result = frl.train(agent, "CartPole-v1", out=out, settings={"lr": 1e-2}, quiet=True, **short)
    assert 0 < result.state.metrics["clip_fraction"] < 1
    print("clip fraction:", result.state.metrics["clip_fraction"].item())
