"""Loops that `jit` compiles once. They sit below `types`, because a `Cycle` is one."""
