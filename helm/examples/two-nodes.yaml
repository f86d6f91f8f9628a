# Two nodes of 8 H100s on InfiniBand, with experts on all sixteen. On slower links, use {tensor: 8, pipeline: 2}.
model: Qwen/Qwen3-235B-A22B
parallel: {tensor: 4, data: 4, expert: true}
modelCache:
  persistentVolumeClaim: {claimName: models} # yours, ReadWriteMany
routers:
  replicas: 4
workers:
  nodes: 2
  gpusPerNode: 8
  rdma: {rdma/ib: 1} # as your device plugin names it
  resources:
    requests: {cpu: 32, memory: 256Gi}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
