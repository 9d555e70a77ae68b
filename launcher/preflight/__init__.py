"""Knowing that a Plan will start, before anything that serves is stopped for it."""
