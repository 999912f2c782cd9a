"""Has glibc keep a step's memory for the next step.

By default it hands large blocks back to the system, and faulting them in again takes up to 40% of an update.
The thresholds belong to the whole process, so `FUNCTIONAL_RL_TUNE_MALLOC=0` leaves them alone.
"""

import ctypes
import os
import platform

from torch import Tensor, fx

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_INT = 2**31 - 1
# A step holds about this many buffers of its largest size at once.
_BUFFERS = 16
_largest = 0


def keep_for(graph: fx.Graph) -> None:
    """Raise the process's thresholds to fit the graph's buffers. They are never lowered."""
    global _largest
    made = [
        node.meta.get("val")
        for node in graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", False)
    ]
    size = max([4 << 20, *(x.numel() * x.element_size() for x in made if isinstance(x, Tensor))])
    is_wanted = os.environ.get("FUNCTIONAL_RL_TUNE_MALLOC") != "0"
    if is_wanted and size > _largest and platform.libc_ver()[0] == "glibc":
        _largest, set_option = size, ctypes.CDLL(None).mallopt
        # An older glibc refuses more than 32 MiB, and then keeps the first value.
        for threshold in (32 << 20, max(2 * size, 32 << 20)):
            set_option(_MMAP_THRESHOLD, min(threshold, _LARGEST_INT))
        set_option(_TRIM_THRESHOLD, min(_BUFFERS * size, _LARGEST_INT))
