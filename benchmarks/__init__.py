"""Speed, memory and learning benchmarks. `python -m benchmarks --help` lists them."""
