"""Processes, their logs and the GPU driver, handled without ever blocking the loop."""
