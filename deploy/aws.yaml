# Outrider on AWS GPU nodes. Set the region and its ImageId, and `pip install boto3`. Then, in the repository's root:
#
#   ray up --yes --no-config-cache deploy/aws.yaml
#   ray exec deploy/aws.yaml 'outrider status --wait 1800'
#   ray attach deploy/aws.yaml --port-forward 8000    # Ray's security group opens only ssh
#   outrider down deploy/aws.yaml
#
# This file is checked against Ray's schema, but has never been launched.
cluster_name: outrider
max_workers: 16

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # or their disks would go on being billed

auth:
  ssh_user: ubuntu
auth_mode: token

head_node_type: coordinator
available_node_types:
  coordinator:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu 24.04 with NVIDIA's driver, such as the "Deep Learning Base OSS Nvidia Driver GPU AMI".
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  target:
    min_workers: 1 # as data_parallel_size in outrider.yaml
    max_workers: 8
    resources: {target: 1}
    node_config: {InstanceType: g6e.2xlarge, ImageId: *image, BlockDeviceMappings: *disk}
  draft:
    min_workers: 1 # as draft_replicas
    max_workers: 8
    resources: {draft: 1}
    node_config: {InstanceType: g6.xlarge, ImageId: *image, BlockDeviceMappings: *disk}

file_mounts:
  ~/outrider/source: .
  ~/outrider/api-key: ~/.outrider-api-key
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update && sudo apt-get install --yes -o DPkg::Lock::Timeout=600 build-essential python3-dev python3-venv
  - bash ~/outrider/source/deploy/install.sh
head_setup_commands:
  - ~/outrider/venv/bin/pip install boto3

head_start_ray_commands:
  - ray stop --force
  - ray start --head --port 6379 --include-dashboard false --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml
  - outrider serve --config ~/outrider/source/deploy/outrider.yaml --device cuda --draft-device cuda
    --placement-timeout 1800 --detach

worker_start_ray_commands:
  - ray stop --force
  - ray start --address $RAY_HEAD_IP:6379 --disable-usage-stats
