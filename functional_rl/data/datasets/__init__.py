"""Data sets: fixed transitions, and the files that hold them."""
