"""The commands. Each parses its options, calls `launcher.api`, and prints the result."""
