"""Adapters between the public wire formats and `generation`. They know nothing of the web framework."""
