"""What is done with many runs, or with a finished one."""
