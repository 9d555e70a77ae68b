"""Paging a person: what is worth it, and getting it there."""
