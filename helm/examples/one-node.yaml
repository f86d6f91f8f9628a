# One node of 8 H100s: two attention groups of four GPUs, over experts that are spread on all eight.
model: Qwen/Qwen3-235B-A22B-FP8
parallel: {tensor: 4, data: 2, expert: true}
workers:
  gpusPerNode: 8
  resources:
    requests: {cpu: 32, memory: 256Gi}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
