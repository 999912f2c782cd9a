// Trains each seed on the command line in turn, and prints its mean return in a final evaluation.
// Include this last: RLtools' templates find only the operations that were declared before them.
#pragma once

#include <rl_tools/rl/utils/evaluation/operations_generic.h>

template <typename Config>
int train_seeds(int count, char** seeds) {
    using Environment = typename Config::ENVIRONMENT;
    namespace evaluation = rlt::rl::utils::evaluation;
    constexpr Index longest = Environment::EPISODE_STEP_LIMIT;
    using Episodes = evaluation::Specification<Floats, Index, Environment, RUN_EVAL_EPISODES, longest>;

    Device device;
    for (int i = 0; i < count; i++) {
        auto state = std::make_unique<typename Config::template State<Config>>();
        rlt::malloc(device, *state);
        rlt::init(device, *state, std::atoi(seeds[i]));
        // Its own test for the end comes one step late.
        while (state->step < Config::CORE_PARAMETERS::STEP_LIMIT) rlt::step(device, *state);

        Environment environment;
        rlt::rl::environments::DummyUI no_display;
        evaluation::Result<Episodes> result;
        rlt::Mode<rlt::mode::Evaluation<>> greedy;
        rlt::evaluate(device, environment, no_display, rlt::get_actor(*state), result, state->rng, greedy);
        std::printf("%f\n", result.returns_mean);
        rlt::free(device, *state);
    }
    return 0;
}
