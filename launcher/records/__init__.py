"""What each run leaves behind."""
