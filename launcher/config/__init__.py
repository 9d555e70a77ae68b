"""Env files, expansion, layers and names."""
