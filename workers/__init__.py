"""What runs on a device: models, their caches, the runner and the sampler."""
