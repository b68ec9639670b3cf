# Outrider on Kubernetes, with the KubeRay operator installed. Push the image of deploy/Dockerfile and name it below.
#
#   kubectl create secret generic outrider \
#       --from-literal=api-key="$(openssl rand -hex 32)" --from-literal=ray-token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kuberay.yaml
#   kubectl exec deployment/outrider -- outrider status --wait 1800
#   kubectl delete -f deploy/kuberay.yaml
#
# This file is checked against Kubernetes' schemas, but has never been applied.
apiVersion: v1
kind: ConfigMap
metadata:
  name: outrider
data:
  outrider.yaml: |
    version: 1
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    draft: HuggingFaceTB/SmolLM2-135M-Instruct
    host: 0.0.0.0
    device: cuda
    draft_device: cuda
    ray_address: auto
    data_parallel_size: 1
    draft_replicas: 1
    worker_tls: true
    placement:
      target:
        resources: {target: 1}
      draft:
        resources: {draft: 1}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: outrider
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: ray
            image: &image outrider:latest
            env: &ray-token
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: outrider, key: ray-token}
            resources:
              limits: {cpu: "1", memory: 4Gi}
  workerGroupSpecs:
    - groupName: target
      replicas: 1 # as data_parallel_size
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {resources: '"{\"target\": 1}"'}
      template:
        spec:
          containers:
            - name: ray
              image: *image
              env: *ray-token
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
    - groupName: draft
      replicas: 1 # as draft_replicas
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {resources: '"{\"draft\": 1}"'}
      template:
        spec:
          containers:
            - name: ray
              image: *image
              env: *ray-token
              resources:
                limits: {cpu: "2", memory: 12Gi, nvidia.com/gpu: "1"}
---
# The coordinator joins Ray as a node that offers nothing. Kubernetes restarts it, and SIGTERM drains it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outrider
spec:
  replicas: 1
  strategy: {type: Recreate} # two coordinators would compete for the same workers' hosts
  selector:
    matchLabels: {app: outrider}
  template:
    metadata:
      labels: {app: outrider}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 45 # more than drain_timeout
      containers:
        - name: coordinator
          image: outrider:latest
          command: [bash, -c]
          args:
            - ray start --address outrider-head-svc:6379 --num-cpus 0 --num-gpus 0 --object-store-memory 100000000
              && exec outrider serve --config /etc/outrider/outrider.yaml
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: outrider, key: ray-token}
            - name: OUTRIDER_API_KEY
              valueFrom:
                secretKeyRef: {name: outrider, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe: # the page answers even while the models load
            httpGet: {path: /, port: http}
            initialDelaySeconds: 120
            timeoutSeconds: 10
          resources:
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/outrider}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: outrider}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: outrider
spec:
  selector: {app: outrider}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
