"""Scripts that run in the engine's interpreter, not ours. Each stands alone, but for `engines/prelude.py`."""
