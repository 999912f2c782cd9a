"""The one training loop. It knows storages and simulators by their protocols only."""
