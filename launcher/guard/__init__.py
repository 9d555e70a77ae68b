"""The guard for API keys. `sent/` is put on the engine's PYTHONPATH, and must hold nothing else."""
