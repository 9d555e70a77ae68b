"""This folder is put on vLLM's PYTHONPATH, so it holds nothing but the guard."""
