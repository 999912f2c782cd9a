"""Trials of spare environments, which find what would spoil a run."""
