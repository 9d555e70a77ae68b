"""The state folder's contents: runs, intents, holds, and the rows of `status`."""
