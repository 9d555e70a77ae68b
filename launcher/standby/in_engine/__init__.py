"""Runs in the engine's interpreter, not ours, out of an archive. It uses the standard library alone."""
