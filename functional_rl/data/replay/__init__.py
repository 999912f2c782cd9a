"""Replays: rings of the latest transitions."""
