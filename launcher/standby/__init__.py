"""What waits beside an engine, so that it is back in seconds."""
