"""A stored sweep, judged and rendered."""
