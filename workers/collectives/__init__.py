"""How ranks exchange tensors: NCCL on GPUs, Gloo on CPUs."""
