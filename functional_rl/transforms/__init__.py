"""Transforms of pure functions. The public ones are exported at the top level."""
