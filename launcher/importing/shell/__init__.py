"""Shell scripts, followed in memory. Bash never sees them, so what they would start or write is only recorded."""
