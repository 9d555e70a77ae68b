"""Compose, start, watch and measure vLLM on your own GPUs."""

__version__ = "0.1.0"
