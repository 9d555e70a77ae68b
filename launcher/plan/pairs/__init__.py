"""Prefill and decode: each engine is composed as a plain one, and they are then joined."""
