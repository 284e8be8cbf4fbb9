# An on-demand head and four spot GPUs on AWS. Checked against Ray's schema; never launched.
#   pip install boto3 && pip wheel --no-deps --wheel-dir dist .
#   ray up --disable-usage-stats cluster/aws.yaml    # It sends ~/.ray/auth_token to the nodes.
#   ray dashboard cluster/aws.yaml                   # An SSH tunnel, for jobs/submit too.
#   ray down cluster/aws.yaml
#
# Create two instance profiles first. Both read and write your bucket; attrdet-head may also
# start and end EC2 instances and pass them the role of attrdet-worker.
cluster_name: attrdet
auth_mode: token
max_workers: 4

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the driver, and no worker.
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: attrdet-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    # attrdet uses the nodes that are there. Ray replaces those that are pre-empted.
    min_workers: 4
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.2xlarge
      # Set ImageId to an Ubuntu image whose NVIDIA driver suits torch's CUDA, if Ray's does not.
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: attrdet-worker}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

file_mounts:
  ~/wheels: dist
setup_commands:
  - python3 -m pip install uv
  - test -d ~/attrdet || python3 -m uv venv --seed --python 3.11 ~/attrdet
  - ~/attrdet/bin/pip install boto3 ~/wheels/attrdet-*.whl
  - ~/attrdet/bin/pip install --no-deps torchattacks==3.5.1
  - grep -q attrdet/bin ~/.bashrc || echo 'export PATH=~/attrdet/bin:$PATH' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=disabled
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
