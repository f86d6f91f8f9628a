# AWS. From the repository's root: ray up deploy/ray-up/aws.yaml. See docs/ray-up.md.
cluster_name: moeray
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a # one zone, since ranks talk in every layer
  cache_stopped_nodes: false # or `ray down` only stops the machines, and their disks are still charged for

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head: # the routers, and no GPU
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image ami-00000000000000000 # the Deep Learning Base AMI of your region; the docs say how to find it
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: p5.4xlarge # one H100; p5.48xlarge has eight
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Iops: 4000, Throughput: 1000} # the default, 125 MB/s, is slow to load from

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
  - uv pip install --python ~/.moeray/venv boto3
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
