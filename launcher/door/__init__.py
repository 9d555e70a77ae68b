"""HAProxy in front of the engines: its configuration, its runtime socket, and the process that keeps it."""
