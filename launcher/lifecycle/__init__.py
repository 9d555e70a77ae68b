"""One run as a command sees it: creating it, giving it a supervisor, adopting it, and waiting for it."""
