"""Patched files laid over an installed engine."""
