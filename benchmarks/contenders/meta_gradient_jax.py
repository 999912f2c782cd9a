"""The program of examples/meta_gradient.py in JAX, with gymnax's chain. It takes seeds and updates."""

import sys

import jax
import jax.numpy as jnp
import optax
from gymnax.environments.bsuite import DiscountingChain
from jax.lax import stop_gradient

ENV, EPISODES, STEPS, ADAM = DiscountingChain(mapping_seed=3), 128, 100, optax.adam(0.1)
PAYDAYS, PAY = jnp.array([1.0, 3, 10, 30, 100]), jnp.array([1, 1, 1, 1.1, 1])


def log_chances(policy, obs):
    return jax.nn.log_softmax(obs[..., :1] * policy[0] + obs[..., 1:] * policy[1] + policy[2])


def play(policy, key):
    def step(carry, key):
        obs, states = carry
        passed = jnp.exp(log_chances(policy, obs)).cumsum(-1)[:, :-1]
        action = (passed < jax.random.uniform(key, (EPISODES, 1))).sum(-1)
        after, states, reward, ended, _ = jax.vmap(lambda *own: ENV.step(key, *own))(states, action)
        return (after, states), (obs, action, reward, ended, after)

    first = jax.vmap(ENV.reset)(jax.random.split(key, EPISODES))
    return jax.lax.scan(step, first, jax.random.split(key, STEPS))[1]


def value(policy, obs, gamma):
    choice, time = obs[..., 0].astype(int), jnp.round(obs[..., 1] * STEPS)
    left = PAYDAYS[choice.clip(0)] - time
    later = (left > 0) * PAY[choice.clip(0)] * jnp.exp(jnp.log(gamma) * (left - 1))
    at_first = (jnp.exp(log_chances(policy, jnp.array([-1.0, 0]))) * PAY * gamma ** (PAYDAYS - 1)).sum()
    return stop_gradient(jnp.where(choice < 0, at_first, later))


def loss(policy, batch, gamma, critic_gamma):
    obs, action, reward, ended, next_obs = batch
    now, after = (value(policy, x, critic_gamma) for x in (obs, next_obs))
    advantage = reward + jnp.where(ended, 0, gamma * after) - now
    advantage = (advantage - stop_gradient(advantage.mean())) * jax.lax.rsqrt(
        stop_gradient(advantage.var()) + 1e-5
    )
    logs = log_chances(policy, obs)
    taken = (logs * (action[..., None] == jnp.arange(5))).sum(-1)
    return (0.005 * (jnp.exp(logs) * logs).sum(-1) - advantage * taken).mean()


def run(key, updates):
    def update(carry, key):
        (policy, logit, moments), keys = carry, jax.random.split(key)
        batch = play(policy, keys[0])

        def stepped(logit):
            gamma = 0.9 + 0.1 * jax.nn.sigmoid(logit)
            return policy - 0.5 * jax.grad(loss)(policy, batch, gamma, gamma), gamma

        (new, gamma), pull_back = jax.vjp(stepped, logit)
        fresh, one = play(new, keys[1]), jnp.ones(())
        step, moments = ADAM.update(pull_back((jax.grad(loss)(new, fresh, one, one), one * 0))[0], moments)
        return (new, logit + step, moments), (gamma, fresh[2].sum(0).mean())

    policy, logit = jax.random.normal(key, (3, 5)) * jnp.array([[0.007], [0.007], [0]]), jnp.zeros(())
    return jax.lax.scan(update, (policy, logit, ADAM.init(logit)), jax.random.split(key, updates))[1]


if __name__ == "__main__":
    seeds, updates = map(int, sys.argv[1:])
    gammas, _ = jax.jit(jax.vmap(lambda key: run(key, updates)))(jax.random.split(jax.random.key(0), seeds))
    print(float(gammas[:, -1].mean()))
