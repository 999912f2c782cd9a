// RLtools' TD3 on its own Pendulum. Its defaults are ours, but for those set here. Sizes come as macros.
#include "common.h"

#include <rl_tools/rl/environments/pendulum/operations_generic.h>
#include <rl_tools/nn/layers/td3_sampling/operations_generic.h>
#include <rl_tools/nn_models/mlp/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/nn/optimizers/adam/operations_generic.h>
#include <rl_tools/rl/algorithms/td3/loop/core/operations_generic.h>

#include "seeds.h"

namespace td3 = rlt::rl::algorithms::td3;
namespace environments = rlt::rl::environments;
using Pendulum = environments::Pendulum<environments::pendulum::Specification<float, Index>>;

struct Parameters : td3::loop::core::DefaultParameters<Floats, Index, Pendulum> {
    struct TD3_PARAMETERS : td3::DefaultParameters<Floats, Index> {
        static constexpr Index ACTOR_BATCH_SIZE = RUN_BATCH_SIZE, CRITIC_BATCH_SIZE = RUN_BATCH_SIZE;
    };
    using OPTIMIZER_PARAMETERS = AdamParameters;
    static constexpr Index STEP_LIMIT = RUN_STEPS, REPLAY_BUFFER_CAP = RUN_STEPS;
    static constexpr Index N_WARMUP_STEPS = RUN_WARMUP;
    static constexpr Index N_WARMUP_STEPS_CRITIC = RUN_WARMUP, N_WARMUP_STEPS_ACTOR = RUN_WARMUP;
    static constexpr Index ACTOR_HIDDEN_DIM = RUN_WIDTH, CRITIC_HIDDEN_DIM = RUN_WIDTH;
    static constexpr Index ACTOR_NUM_LAYERS = RUN_HIDDEN_LAYERS + 1, CRITIC_NUM_LAYERS = ACTOR_NUM_LAYERS;
};

int main(int argc, char** argv) {
    return train_seeds<td3::loop::core::Config<Floats, Index, Rng, Pendulum, Parameters>>(argc - 1, argv + 1);
}
