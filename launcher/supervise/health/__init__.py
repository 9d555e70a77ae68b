"""Watching a run that is up."""
