import pytest
import torch
from triton.compiler import CompilationError

import functional_rl as frl
from functional_rl import random
from functional_rl._base import threefry
from functional_rl._compiler import gpu as back_end
from tests.cuda_check.pretend_gpu import KERNEL

KEYS = torch.stack([frl.key(seed) for seed in (0, 1, 2**64 - 1)])


def test_every_key_operation_is_exact(gpu):
    def draws(keys, number):
        derived = (
            frl.split(keys, 5),
            frl.fold_in(keys, number),
            frl.fold_in(keys, 7),
            torch.vmap(frl.split)(keys),
        )
        whole = random.integers(keys, (33,), -5, 2**40), random.permutation(keys, 20)
        return *derived, *whole, random.uniform(keys, (33,)).view(torch.int32), random.normal(keys, (33,))

    gpu.assert_equals_the_cpu(draws, KEYS, torch.tensor(2**33 + 1))


def test_a_draw_is_one_kernel(gpu):
    gpu.assert_equals_the_cpu(lambda keys: frl.split(keys, 5), KEYS)
    assert len(KERNEL.findall(gpu.code[0])) <= 2 and gpu.code[0].count(str(0x1BD11BDA)) == 1


def test_large_integers_stay_out_of_index_arithmetic(gpu):
    gpu.assert_equals_the_cpu(
        lambda x: [x + (torch.arange(3) + 2**61), x + torch.arange(3) * 2**30], KEYS[:, 0]
    )


def test_the_check_catches_a_counter_that_is_folded_into_index_arithmetic(gpu, monkeypatch):
    monkeypatch.setitem(back_end.OPTIONS, "constant_and_index_propagation", True)
    with pytest.raises(CompilationError, match="out of range for type int32"):
        gpu.jit(lambda keys: frl.split(keys, 5))(KEYS)


def test_the_check_catches_a_kernel_with_other_numbers(gpu, monkeypatch):
    expected = frl.split(KEYS, 5)
    monkeypatch.setattr(threefry, "_ROTATIONS", threefry._ROTATIONS[::-1])
    assert not torch.equal(gpu.jit(lambda keys: frl.split(keys, 5))(KEYS), expected)
