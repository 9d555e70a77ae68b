"""All that is known of DSpark, the remote drafter of a vLLM fork."""
