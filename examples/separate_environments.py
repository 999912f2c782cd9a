"""Four agents, each with its own weights, rate and environment, act and learn in one call each."""

import gymnasium as gym
import torch

import functional_rl as frl

RATES, STEPS = [1e-4, 3e-4, 1e-3, 3e-3], 210
envs = gym.make_vec(
    "Pendulum-v1", len(RATES), "sync", vector_kwargs={"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
)
agent = frl.agents.ddpg(envs.single_observation_space, envs.single_action_space, hidden=(16,))
many = frl.population(agent)
states = first = many.init(frl.split(frl.key(0), len(RATES)), lr=RATES)
act, learn = frl.jit(many.act), frl.jit(many.train_step)

# Agent i gets row i of everything: a batch of one observation, then 32 of its own transitions.
obs, history = torch.as_tensor(envs.reset(seed=0)[0]), []
for key in frl.split(frl.key(1), STEPS):
    action = act(states, obs[:, None], frl.split(key, len(RATES)))[:, 0]
    next_obs, reward, terminated, truncated = map(torch.as_tensor, envs.step(action.numpy())[:4])
    history.append(frl.Transition(obs, action, reward.float(), terminated, next_obs))
    rows = frl.random.integers(frl.fold_in(key, 0), (1, 32), 0, len(history))
    batches = frl.tree.map(lambda x: x.movedim(2, 0), frl.tree.take(frl.tree.stack(history), rows))
    states = learn(states, batches)  # batches lead with [agents, updates_per_call, 32]
    obs, ended = next_obs, (terminated | truncated).numpy()
    if ended.any():
        obs = torch.as_tensor(envs.reset(options={"reset_mask": ended})[0])

before, after = (x.variables["critic"].params["0.weight"] for x in (first, states))
moved = (after - before).flatten(1).norm(dim=1)
for rate, distance, loss in zip(RATES, moved, states.metrics["critic_loss"], strict=True):
    print(f"lr {rate:.0e}: the critic moved {distance:.2f}, and its loss is {loss:.1f}")
assert (moved.diff() > 0).all()
