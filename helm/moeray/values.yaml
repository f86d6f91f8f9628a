# docs/kubernetes.md explains these, and helm/examples/ has whole sets.

# rayservice needs KubeRay's operator. statefulset needs none, and cannot add nodes or upgrade blue-green.
mode: rayservice
# recreate stops the old cluster to free its GPUs. blue-green serves throughout, and needs twice as many.
upgrade: recreate

image: "" # built from deploy/Dockerfile, as in registry.example.com/moeray:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

model: "" # a Hub id, or a folder in one of `volumes`
# Other flags of `moeray serve`, with underscores, as in served_model_name or max_model_len.
options:
  watchdog_seconds: 30

# An engine takes tensor x data x pipeline GPUs, and each tensor-parallel group is on one node.
parallel:
  tensor: 1
  data: 1
  pipeline: 1
  expert: false

engines:
  min: 1
  max: null # above min, their number follows the queue

# Each names a Secret that you have made, and a key in it.
apiKey: {secret: "", key: api-key}
hubToken: {secret: "", key: token}
# Ray's calls always need a token. One is generated, unless this names a Secret with the key auth_token.
rayToken: {secret: ""}

# Any volume source, as in {persistentVolumeClaim: {claimName: models}}. Without one, a cache goes with its pod.
modelCache: {}
kernelCache: {}

startupSeconds: 1800 # for a pod to join Ray, and for `helm test` to wait for the model; the load itself has no limit
drainSeconds: 120 # for live requests to finish when a pod is stopped

# The pods with GPUs.
workers:
  nodes: 1
  maxNodes: null # above nodes, KubeRay adds pods for engines that wait for GPUs
  gpusPerNode: 1 # 0 runs the ranks on CPUs, to try the chart out
  gpuResource: nvidia.com/gpu
  rdma: {} # a device plugin's resources for each pod, as in {rdma/ib: 1}
  sharedMemory: 16Gi # /dev/shm, for NCCL; what is used of it counts as the pod's memory
  resources:
    requests: {cpu: 4, memory: 32Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# The pods that clients reach.
routers:
  replicas: 2
  resources:
    requests: {cpu: 2, memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# Ray's head.
head:
  resources:
    requests: {cpu: 2, memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# With a Redis of yours, Ray's state outlives the head, and the model is served while the head is replaced.
gcsFaultTolerance:
  redisAddress: "" # HOST:PORT, or rediss://HOST:PORT
  password: {secret: "", key: password}

# For every pod.
env: []
volumes: []
volumeMounts: []
serviceAccountName: ""
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  paths: [/v1, /tokenize, /detokenize] # and not /metrics, which needs no key
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1 # of the workers, of the routers, and of the head; 0 refuses every eviction

# Each list holds NetworkPolicy peers, and an empty one means anybody.
networkPolicy:
  enabled: true
  httpFrom: []
  metricsFrom: []
  operatorFrom: # KubeRay, which calls the head's dashboard
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

monitoring:
  podMonitor: false
  rules: false # they cover every release that a Prometheus scrapes, so turn them on in one
  dashboard: false
  labels: {} # that your Prometheus selects by, as in {release: kube-prometheus-stack}
  dashboardLabels: {grafana_dashboard: "1"}
