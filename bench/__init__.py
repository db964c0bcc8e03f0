"""Benchmarks: `python -m bench SUITE`. docs/benchmarks.md describes the method."""
