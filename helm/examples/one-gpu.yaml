# One GPU of 80 GB.
model: Qwen/Qwen3-30B-A3B
routers:
  replicas: 1
workers:
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
