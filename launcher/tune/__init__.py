"""Finding better settings, and proving them with a sweep."""
