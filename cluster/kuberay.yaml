# A head and four GPU workers, for KubeRay 1.6 or newer. Never launched.
# Push cluster/Dockerfile's image, and put its name in both `image` fields.
#   kubectl create secret generic attrdet-s3 --from-env-file=s3.env    # AWS_ACCESS_KEY_ID=...
#   kubectl apply -f cluster/kuberay.yaml
#   kubectl port-forward service/attrdet-head-svc 8265 &               # For jobs/submit too.
#   export RAY_AUTH_TOKEN=$(kubectl get secret attrdet -o jsonpath='{.data.auth_token}' | base64 -d)
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: attrdet
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # KubeRay makes the secret, and gives it to every pod.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # It runs the driver, and no worker.
    template:
      spec:
        containers:
          - name: head
            image: attrdet
            envFrom:
              - secretRef: {name: attrdet-s3, optional: true}  # The driver hands the keys on.
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 4  # Raise it during a run, and the new pods are used.
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: attrdet
              resources:
                requests: {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
