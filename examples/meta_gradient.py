"""Learns the discount by its meta-gradient, on the discounting chain (Bonnet et al., 2022).

The best action pays late, so it is best only for a gamma above 0.9967. The outer loss finds that gamma only
if its critic is undiscounted too. With the usual critic, which is the update's own, gamma sinks.
"""

import sys

import torch

import functional_rl as frl

ENV, EPISODES, ADAM = frl.pure.discounting_chain(), 128, frl.optim.adam()
PAYDAYS, PAY = torch.tensor([1.0, 3, 10, 30, 100]), torch.tensor([1, 1, 1, 1.1, 1])


def log_chances(policy, obs):
    return (obs[..., :1] * policy[0] + obs[..., 1:] * policy[1] + policy[2]).log_softmax(-1)


def play(policy, key):
    def step(episodes, key):
        passed = log_chances(policy, episodes.obs).exp().cumsum(-1)[:, :-1]
        action = (passed < frl.random.uniform(key, (EPISODES, 1))).sum(-1)
        after, outcome = torch.vmap(lambda *own: ENV.advance(*own, key, {}))(episodes, action)
        return after, (episodes.obs, action, outcome.reward, outcome.terminated, outcome.next_obs)

    first = torch.vmap(lambda key: ENV.begin(key, {}))(frl.split(key, EPISODES))
    return frl.scan(step, first, frl.split(key, ENV.max_steps))[1]


def value(policy, obs, gamma):
    """The true value, which takes the place of a learned critic."""
    choice, time = obs[..., 0].long(), (obs[..., 1] * ENV.max_steps).round()
    left = PAYDAYS[choice.clamp(min=0)] - time
    later = (left > 0) * PAY[choice.clamp(min=0)] * (gamma.log() * (left - 1)).exp()
    at_first = (log_chances(policy, torch.tensor([-1.0, 0])).exp() * PAY * gamma ** (PAYDAYS - 1)).sum()
    return torch.where(choice < 0, at_first, later).detach()


def loss(policy, batch, gamma, critic_gamma):
    obs, action, reward, terminated, next_obs = batch
    now, after = (value(policy, x, critic_gamma) for x in (obs, next_obs))
    advantage = frl.ops.td_target(reward, terminated, after, gamma) - now
    advantage = (advantage - advantage.mean().detach()) * (advantage.var().detach() + 1e-5).rsqrt()
    logs = log_chances(policy, obs)
    taken = (logs * (action[..., None] == torch.arange(5))).sum(-1)
    return (0.005 * (logs.exp() * logs).sum(-1) - advantage * taken).mean()


def run(key, updates, has_outer_critic):
    """One seed's gamma and mean return after each update."""

    def update(carry, key):
        (policy, logit, moments), keys = carry, frl.split(key)
        batch = play(policy, keys[0])

        def stepped(logit):
            gamma = 0.9 + 0.1 * logit.sigmoid()
            return policy - 0.5 * torch.func.grad(loss)(policy, batch, gamma, gamma), gamma

        (new, gamma), pull_back = torch.func.vjp(stepped, logit)
        fresh, one = play(new.detach(), keys[1]), torch.ones(())
        towards = torch.func.grad(loss)(new, fresh, one, one if has_outer_critic else gamma)
        logit, moments = ADAM.update(pull_back((towards, one * 0))[0], moments, logit, 0.1)
        return (new, logit, moments), (gamma, fresh[2].sum(0).mean())

    policy, logit = frl.random.normal(key, (3, 5)) * torch.tensor([[0.007], [0.007], [0]]), torch.zeros(())
    return frl.scan(update, (policy, logit, ADAM.init(logit)), frl.split(key, updates))[1]


def train(seeds, updates, has_outer_critic):
    runs = frl.jit(torch.vmap(lambda key: run(key, updates, has_outer_critic)))
    return runs(frl.split(frl.key(0), seeds))


if __name__ == "__main__":
    seeds, updates = map(int, sys.argv[1:] or (10, 1000))
    for has_outer_critic in (True, False):
        gammas, returns = train(seeds, updates, has_outer_critic)
        gamma, final = gammas[:, -1], returns[:, -1]
        print(f"outer critic: {has_outer_critic}")
        print(f"  gamma {gamma.mean():.4f}, from {gamma.min():.4f} to {gamma.max():.4f}")
        print(f"  return {final.mean():.3f}, from {final.min():.3f} to {final.max():.3f}")
        if updates >= 1000 and has_outer_critic:
            assert gamma.mean() > 0.997 and final.mean() > 1.08
        elif updates >= 1000:
            assert gamma.mean() < 0.91 and final.mean() < 1.005
