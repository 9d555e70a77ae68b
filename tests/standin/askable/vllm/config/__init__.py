"""Its refusals may be those of the CPU platform, whatever they say."""
