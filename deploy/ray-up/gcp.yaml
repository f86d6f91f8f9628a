# Google Cloud. From the repository's root: ray up deploy/ray-up/gcp.yaml. See docs/ray-up.md.
cluster_name: moeray
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head: # the routers, and no GPU
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            # The workers' image, since Ray needs the same Python on every machine.
            sourceImage: &image projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 12, GPU: 1} # of machineType: Ray cannot look them up here
    node_config:
      machineType: a2-ultragpu-1g # one A100 of 80 GB; a3-highgpu-8g has eight H100s
      scheduling: {onHostMaintenance: TERMINATE}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 500
            diskType: zones/us-central1-a/diskTypes/pd-ssd
            sourceImage: *image

file_mounts:
  ~/moeray: .
rsync_exclude: [/.git, /.tools, /.venv, /.*_cache, /build, /dist, "*.egg-info", __pycache__]

initialization_commands:
  - cloud-init status --wait; sudo apt-get update -qq
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -qq -y gcc python3-dev python3-venv
setup_commands:
  - ~/moeray/deploy/ray-up/node install
head_setup_commands:
  - ~/moeray/deploy/ray-up/node check
  # A worker that comes later must get the head's Ray, and not a newer one.
  - uv pip freeze --python ~/.moeray/venv | grep ^ray== > ~/.moeray/head-ray.txt
  - uv pip install --python ~/.moeray/venv google-api-python-client cryptography
cluster_synced_files: [~/.moeray/head-ray.txt]
worker_setup_commands:
  - uv pip install --python ~/.moeray/venv -r ~/.moeray/head-ray.txt

head_start_ray_commands:
  - ~/moeray/deploy/ray-up/node stop
  - ~/moeray/deploy/ray-up/node ray start --head --port=6379 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - ~/moeray/deploy/ray-up/node serve 0.0.0.0 8000
worker_start_ray_commands:
  - ~/moeray/deploy/ray-up/node stop
  - ~/moeray/deploy/ray-up/node ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
