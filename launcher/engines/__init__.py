"""What is known of each engine, behind the interface in `interface.py`."""

DEFAULT_ENGINE = "vllm"
