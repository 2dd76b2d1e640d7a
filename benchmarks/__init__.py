"""One harness for every published timing. See `python -m benchmarks --help`."""
