# paper.toml on the cluster of cluster/kuberay.yaml, with the image's code. Never launched.
#   kubectl apply -f jobs/paper.rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: attrdet-paper
spec:
  clusterSelector:
    ray.io/cluster: attrdet
  entrypoint: >-
    attrdet run s3://BUCKET/imagenet/train --out s3://BUCKET/runs/paper
    --recipe /opt/attrdet/jobs/paper.toml --limit 550000
