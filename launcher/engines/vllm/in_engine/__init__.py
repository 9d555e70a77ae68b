"""Scripts that run in vLLM's interpreter or image, as those of `engines.in_engine` do."""
