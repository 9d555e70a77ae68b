"""Compose, start, watch and measure vLLM and SGLang on your own GPUs. Programs use `launcher.api`."""

__version__ = "0.3.0"
