# Redis, a pod of workers on each of two cards, and a monitor. Push config/Dockerfile's image to your
# registry, put its name in the three `image: gpuworkers:local` lines, and then:
#
#     kubectl create secret generic gpuworkers --from-literal=redis-password=$(openssl rand -hex 16) \
#         --from-literal=flower-basic-auth=admin:$(openssl rand -hex 16)
#     kubectl apply -f config/kubernetes.yaml
#
# Checked: against the Kubernetes 1.34 schemas, strictly. Not checked: it has never been applied to a cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuworkers
data:
  # A number of replicas would count over all pods. With "per-gpu", each new pod adds one of each model.
  gpuworkers.toml: |
    [pool]
    require_gpu = true

    [models.detector]
    replicas = "per-gpu"

    [models.indexer]
    replicas = "per-gpu"
---
apiVersion: v1
kind: Service
metadata:
  name: gpuworkers-redis
spec:
  selector: {app: gpuworkers-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gpuworkers-redis
spec:
  serviceName: gpuworkers-redis
  selector:
    matchLabels: {app: gpuworkers-redis}
  template:
    metadata:
      labels: {app: gpuworkers-redis}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7.2-bookworm
          args: [--appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: gpuworkers, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
          resources:
            requests: {cpu: 500m, memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuworkers
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # A new pod needs the old one's card.
  selector:
    matchLabels: {app: gpuworkers}
  template:
    metadata:
      labels: {app: gpuworkers}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # Longer than the longest batch.
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: workers
          image: gpuworkers:local
          args: [gpuworkers, up]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: gpuworkers, key: redis-password}
            - {name: CELERY_BROKER_URL, value: "redis://:$(REDIS_PASSWORD)@gpuworkers-redis:6379/0"}
            - {name: CELERY_RESULT_BACKEND, value: "redis://:$(REDIS_PASSWORD)@gpuworkers-redis:6379/1"}
            - {name: GPUWORKERS_CONFIG, value: /etc/gpuworkers/gpuworkers.toml}
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            exec:
              command: [gpuworkers, probe, startup]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 200 # Longer than `load_timeout`, whose error says more.
          readinessProbe:
            exec:
              command: [gpuworkers, probe, ready]
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [gpuworkers, probe, live]
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/gpuworkers, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuworkers}
      volumes:
        - name: config
          configMap: {name: gpuworkers}
        - name: state # A new pod downloads the weights again, unless this is a persistent volume.
          emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuworkers-monitor
spec:
  replicas: 1 # It reports the whole pool.
  selector:
    matchLabels: {app: gpuworkers-monitor}
  template:
    metadata:
      labels: {app: gpuworkers-monitor}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9808"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named flower would set FLOWER_PORT, which Flower reads.
      securityContext: {runAsNonRoot: true}
      containers:
        - name: metrics
          image: gpuworkers:local
          args: [gpuworkers, status, --metrics, "0.0.0.0:9808"]
          env:
            - &password
              name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: gpuworkers, key: redis-password}
            - &broker {name: CELERY_BROKER_URL, value: "redis://:$(REDIS_PASSWORD)@gpuworkers-redis:6379/0"}
            - &results {name: CELERY_RESULT_BACKEND, value: "redis://:$(REDIS_PASSWORD)@gpuworkers-redis:6379/1"}
          ports:
            - {name: metrics, containerPort: 9808}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
        - name: flower # Reach it with `kubectl port-forward deployment/gpuworkers-monitor 5555`.
          image: gpuworkers:local
          args: [celery, -A, gpuworkers, flower, --address=127.0.0.1]
          env:
            - *password
            - *broker
            - *results
            - name: FLOWER_BASIC_AUTH
              valueFrom:
                secretKeyRef: {name: gpuworkers, key: flower-basic-auth}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
