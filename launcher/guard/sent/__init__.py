"""What the engine imports. It runs in the engine's interpreter, not in ours."""
