import platform
import subprocess
import sys

import pytest

# In a process of its own, because the thresholds last.
FAULTS = """
import os, resource, torch
from functional_rl._compiler.cpu import heap
from functional_rl._base.tracer.recording import trace

def faults():
    counts = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(10 << 20)
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)

print(faults())
for os.environ["FUNCTIONAL_RL_TUNE_MALLOC"] in "01":
    heap.keep_for(trace(lambda x: [x + 1], [torch.empty(10 << 20)]))
    print(faults())
"""


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="needs a glibc that keeps large blocks")
def test_a_large_buffer_is_not_faulted_in_at_every_step_unless_that_is_switched_off():
    output = subprocess.run([sys.executable, "-c", FAULTS], capture_output=True, text=True, check=True).stdout
    default, switched_off, kept = map(int, output.split())
    assert kept < default / 4 < switched_off
