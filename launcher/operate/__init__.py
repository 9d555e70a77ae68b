"""Intent, holds, and the verbs built on them."""
