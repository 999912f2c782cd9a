"""C++ kernels, and tapes of their calls."""
