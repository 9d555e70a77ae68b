"""Commands and rendering. Each command imports what it needs, since imports are most of our latency."""
