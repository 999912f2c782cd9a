"""Assertions, laws and probe environments for testing your own functions and agents.

Every check raises `AssertionError` and works under any test runner. Hypothesis strategies are in
`functional_rl.testing.strategies`, the only module that needs Hypothesis.
"""

from functional_rl.samples import sample_batch, sample_space
from functional_rl.testing.agent_laws import AGENT_LAWS, assert_agent_laws
from functional_rl.testing.assertions import (
    assert_dtype,
    assert_finite,
    assert_no_aliasing,
    assert_same_structure,
    assert_shape,
    assert_trees_close,
    assert_trees_equal,
)
from functional_rl.testing.environments import assert_environment_laws
from functional_rl.testing.gradients import assert_numerical_gradients
from functional_rl.testing.laws import (
    assert_compiled_equals_eager,
    assert_functions_agree,
    assert_members_independent,
    assert_population_equals_loop,
    assert_settings_have_effect,
    assert_stable_structure,
)
from functional_rl.testing.meta_gradients import assert_differentiable
from functional_rl.testing.probes import PROBES, ProbeEnv
from functional_rl.testing.probing import assert_solves_probe
from functional_rl.testing.purity import assert_fresh_noise, assert_pure
from functional_rl.testing.variants import VARIANTS, Variant, record_compiles

__all__ = [
    "AGENT_LAWS",
    "PROBES",
    "VARIANTS",
    "ProbeEnv",
    "Variant",
    "assert_agent_laws",
    "assert_compiled_equals_eager",
    "assert_differentiable",
    "assert_dtype",
    "assert_environment_laws",
    "assert_finite",
    "assert_fresh_noise",
    "assert_functions_agree",
    "assert_members_independent",
    "assert_no_aliasing",
    "assert_numerical_gradients",
    "assert_population_equals_loop",
    "assert_pure",
    "assert_same_structure",
    "assert_settings_have_effect",
    "assert_shape",
    "assert_solves_probe",
    "assert_stable_structure",
    "assert_trees_close",
    "assert_trees_equal",
    "record_compiles",
    "sample_batch",
    "sample_space",
]
