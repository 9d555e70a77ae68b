"""A run that spans machines: what the head asks of a node, the agent that answers there, and the mirror of its run."""
