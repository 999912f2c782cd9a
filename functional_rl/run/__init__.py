"""Training runs: loops, logs and progress. The public functions are exported at the top level."""
