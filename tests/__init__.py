"""A regular package, or the `tests` that some libraries install would take its place."""
