# Outrider on hosts of your own. Set the addresses, the user and DRAFT_HOSTS, and then, in the repository's root:
#
#   ray up --yes --no-config-cache deploy/on-premises.yaml
#   ray exec deploy/on-premises.yaml 'outrider status --wait 900'
#   outrider down deploy/on-premises.yaml
#
# docs/cluster.md says what the hosts need.
cluster_name: outrider

provider:
  type: local
  head_ip: 10.0.0.10 # runs the coordinator, and no model
  worker_ips: [10.0.0.11, 10.0.0.12]

auth:
  ssh_user: outrider
  ssh_private_key: ~/.ssh/outrider # Ray copies it to the head, so make one for this purpose
auth_mode: token

file_mounts:
  ~/outrider/source: .
  ~/outrider/api-key: ~/.outrider-api-key
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - bash ~/outrider/source/deploy/install.sh

head_start_ray_commands:
  - ray stop --force
  # With this provider, Ray's second autoscaler starts one worker too few.
  - RAY_enable_autoscaler_v2=0 ray start --head --port 6379 --num-gpus 0 --include-dashboard false
    --disable-usage-stats --autoscaling-config ~/ray_bootstrap_config.yaml
  - outrider serve --config ~/outrider/source/deploy/outrider.yaml --detach

worker_start_ray_commands:
  - ray stop --force
  # The provider has one kind of node, so each host works out its own role.
  - >-
    DRAFT_HOSTS="10.0.0.12";
    role=target;
    for address in $(hostname -I); do [[ " $DRAFT_HOSTS " == *" $address "* ]] && role=draft; done;
    ray start --address $RAY_HEAD_IP:6379 --resources "{\"$role\": 1}" --disable-usage-stats
