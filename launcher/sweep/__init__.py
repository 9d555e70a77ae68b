"""Benchmark sweeps and their verdicts."""
