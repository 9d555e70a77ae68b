"""Scripts that run in the engine's interpreter or image. They use only the standard library and each other."""
