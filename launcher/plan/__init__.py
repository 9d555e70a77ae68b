"""From settings to a checked Plan, and from a Plan to a Placement."""
