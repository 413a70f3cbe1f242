"""Measures the figures of docs/benchmarks.md. Run it with `nox -s figures`."""
