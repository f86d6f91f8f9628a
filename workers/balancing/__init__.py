"""Counts the load on each rank's experts, and evens it out."""
