"""What is known of vLLM, SGLang and DSpark."""
