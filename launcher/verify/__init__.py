"""Whether an engine does for clients what its predecessor did."""
