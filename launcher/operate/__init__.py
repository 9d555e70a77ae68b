"""Intents, the next step that follows from them, and a file for each verb."""
