"""Which layouts of a model fit some GPUs, and how fast they should be."""
