"""A stand-in for the parts of vLLM 0.10 that its benchmark needs: the oldest shape that sweeps support."""
