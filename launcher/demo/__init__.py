"""The bundled engine's installer and draft proxy."""
