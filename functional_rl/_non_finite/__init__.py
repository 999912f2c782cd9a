"""What `--debug` rests on: it finds the first value of a run that is NaN or infinite."""
