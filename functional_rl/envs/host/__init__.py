"""Environments that step in Python."""
