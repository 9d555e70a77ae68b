"""The demo's installer, its draft proxy, and what SGLang needs on a CPU."""
