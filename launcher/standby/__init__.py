"""Standbys, which bring an engine back in seconds: interpreters that have imported it, or a second one asleep."""
