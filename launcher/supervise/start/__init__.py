"""One start, from waiting for the GPUs to the last gate."""
