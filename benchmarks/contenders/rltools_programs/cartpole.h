// Gymnasium's CartPole-v1, which RLtools lacks. Its PPO has only Gaussian policies, so the action is one
// number, whose sign chooses between the two pushes.
#pragma once

#include <cmath>

#include "common.h"
#include <rl_tools/rl/environments/operations_generic.h>

struct CartPole : rlt::rl::environments::Environment<float, Index> {
    using T = float;
    using TI = Index;
    struct State {
        float position, velocity, angle, spin;
    };
    struct Parameters {};
    struct Observation {
        static constexpr Index DIM = 4;
    };
    using ObservationPrivileged = Observation;
    static constexpr Index ACTION_DIM = 1, EPISODE_STEP_LIMIT = 500;

    static constexpr float SECONDS_PER_STEP = 0.02f;

    static State pushed(const State& now, bool rightwards) {
        constexpr float gravity = 9.8f, force = 10, pole_mass = 0.1f, total_mass = 1.1f, half_length = 0.5f;
        constexpr float moment = pole_mass * half_length;
        const float sine = std::sin(now.angle), cosine = std::cos(now.angle);
        const float push = rightwards ? force : -force;
        const float drive = (push + moment * now.spin * now.spin * sine) / total_mass;
        const float inertia = half_length * (4.f / 3 - pole_mass * cosine * cosine / total_mass);
        const float spin_rate = (gravity * sine - cosine * drive) / inertia;
        const float acceleration = drive - moment * spin_rate * cosine / total_mass;
        return {
            now.position + SECONDS_PER_STEP * now.velocity,
            now.velocity + SECONDS_PER_STEP * acceleration,
            now.angle + SECONDS_PER_STEP * now.spin,
            now.spin + SECONDS_PER_STEP * spin_rate,
        };
    }

    static bool has_failed(const State& now) {
        constexpr float track_end = 2.4f, twelve_degrees = 12 * rlt::math::PI<float> / 180;
        return std::abs(now.position) > track_end || std::abs(now.angle) > twelve_degrees;
    }
};

// The functions by which RLtools drives an environment.
namespace rl_tools {
inline void malloc(::Device&, const CartPole&) {}
inline void free(::Device&, const CartPole&) {}
inline void init(::Device&, const CartPole&) {}
inline void initial_parameters(::Device&, const CartPole&, CartPole::Parameters&) {}
inline void sample_initial_parameters(::Device&, const CartPole&, CartPole::Parameters&, Rng&) {}

inline void initial_state(::Device&, const CartPole&, CartPole::Parameters&, CartPole::State& state) {
    state = {};
}

inline void sample_initial_state(
    ::Device& device, const CartPole&, CartPole::Parameters&, CartPole::State& state, Rng& rng
) {
    auto draw = [&] { return random::uniform_real_distribution(device.random, -0.05f, 0.05f, rng); };
    state = {draw(), draw(), draw(), draw()};
}

template <typename Row>
float step(
    ::Device&, const CartPole&, CartPole::Parameters&, const CartPole::State& state,
    const Matrix<Row>& action, CartPole::State& next, Rng&
) {
    next = CartPole::pushed(state, get(action, 0, 0) > 0);
    return CartPole::SECONDS_PER_STEP;
}

template <typename Row>
float reward(
    ::Device&, const CartPole&, CartPole::Parameters&, const CartPole::State&, const Matrix<Row>&,
    const CartPole::State&, Rng&
) {
    return 1;
}

template <typename Row>
void observe(
    ::Device&, const CartPole&, const CartPole::Parameters&, const CartPole::State& state,
    CartPole::Observation, Matrix<Row>& observation, Rng&
) {
    Index column = 0;
    for (float x : {state.position, state.velocity, state.angle, state.spin})
        set(observation, 0, column++, x);
}

inline bool terminated(::Device&, const CartPole&, CartPole::Parameters&, const CartPole::State& now, Rng&) {
    return CartPole::has_failed(now);
}
}  // namespace rl_tools
