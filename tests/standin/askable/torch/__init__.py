"""Only its version.py is read."""
