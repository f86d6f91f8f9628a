# Your own machines. From the repository's root: ray up deploy/ray-up/machines.yaml. See docs/ray-up.md.
cluster_name: moeray

provider:
  type: local
  head_ip: 192.0.2.10 # its GPUs are used too
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/moeray # Ray copies it to the head, so make one for this cluster alone

file_mounts:
  ~/moeray: .
rsync_exclude: [/.git, /.tools, /.venv, /.*_cache, /build, /dist, "*.egg-info", __pycache__]

setup_commands:
  - ~/moeray/deploy/ray-up/node install
head_setup_commands:
  - ~/moeray/deploy/ray-up/node check
  # A worker that comes later must get the head's Ray, and not a newer one.
  - uv pip freeze --python ~/.moeray/venv | grep ^ray== > ~/.moeray/head-ray.txt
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
