// RLtools' PPO on CartPole. Its defaults are ours, but for those set here. Sizes come as macros.
#include "common.h"

#include "cartpole.h"
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>

#include "seeds.h"

namespace ppo = rlt::rl::algorithms::ppo;

struct Parameters : ppo::loop::core::DefaultParameters<Floats, Index, CartPole> {
    struct PPO_PARAMETERS : ppo::DefaultParameters<Floats, Index, RUN_BATCH_SIZE> {
        static constexpr Index N_EPOCHS = RUN_EPOCHS;
        static constexpr float ACTION_ENTROPY_COEFFICIENT = 0;
    };
    using OPTIMIZER_PARAMETERS = AdamParameters;
    static constexpr Index N_ENVIRONMENTS = RUN_NUM_ENVS, ON_POLICY_RUNNER_STEPS_PER_ENV = RUN_ROLLOUT_STEPS;
    static constexpr Index DATASET_SIZE = RUN_NUM_ENVS * RUN_ROLLOUT_STEPS, BATCH_SIZE = RUN_BATCH_SIZE;
    static constexpr Index STEP_LIMIT = RUN_STEPS / DATASET_SIZE;  // It counts rollouts.
    static constexpr Index EPISODE_STEP_LIMIT = CartPole::EPISODE_STEP_LIMIT;
    static constexpr Index ACTOR_HIDDEN_DIM = RUN_WIDTH, CRITIC_HIDDEN_DIM = RUN_WIDTH;
    static constexpr Index ACTOR_NUM_LAYERS = RUN_HIDDEN_LAYERS + 1, CRITIC_NUM_LAYERS = ACTOR_NUM_LAYERS;
    static constexpr auto ACTOR_ACTIVATION_FUNCTION = rlt::nn::activation_functions::TANH;
    static constexpr auto CRITIC_ACTIVATION_FUNCTION = ACTOR_ACTIVATION_FUNCTION;
};

int main(int argc, char** argv) {
    return train_seeds<ppo::loop::core::Config<Floats, Index, Rng, CartPole, Parameters>>(argc - 1, argv + 1);
}
