// What both programs start with: RLtools' back end, number types and optimizer.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>

#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>

namespace rlt = rl_tools;

using Device = rlt::devices::DEVICE_FACTORY<>;
using Rng = Device::SPEC::RANDOM::ENGINE<>;
using Index = Device::index_t;
using Floats = rlt::numeric_types::Policy<float>;

struct AdamParameters : rlt::nn::optimizers::adam::DEFAULT_PARAMETERS_PYTORCH<Floats> {
    static constexpr float ALPHA = RUN_LR;
};
