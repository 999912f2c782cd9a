"""Sweeps: grids that take several populations, on one machine or many."""
