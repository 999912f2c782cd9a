"""What `jit` does behind its face. docs/compiler.md follows a function through it."""
