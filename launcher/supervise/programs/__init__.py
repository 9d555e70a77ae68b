"""The programs of a run, one by one and as a group."""
