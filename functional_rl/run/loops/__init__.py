"""One loop for each source of data: a replay, rollouts or a data set."""
