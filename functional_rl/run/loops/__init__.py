"""The training loops. `choice.py` says which one a run gets."""
