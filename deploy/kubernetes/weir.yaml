apiVersion: v1
kind: ConfigMap
metadata:
  name: weir
data:
  # Pods reload weir.yaml when it changes.
  weir.yaml: |
    upstream: http://app:3000
    # List the ingress addresses here, or all clients share the ingress address's counter.
    # trusted_proxies: [10.0.0.0/24]
    timeouts: {shutdown_delay: 5s, drain: 20s}
    limits:
      per-client: {rate: 100/min}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir
spec:
  replicas: 2
  selector:
    matchLabels: {app: weir}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: weir}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8089"}
    spec:
      terminationGracePeriodSeconds: 30 # greater than shutdown_delay + drain
      automountServiceAccountToken: false
      enableServiceLinks: false # service links' WEIR_* variables would collide with Weir's settings
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: weir}
      containers:
        - name: weir
          image: weir
          args: [serve, --config, /etc/weir/weir.yaml]
          env:
            - name: WEIR_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: weir, key: admin-token}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: weir, key: redis-password}
            - {name: WEIR_REDIS, value: "redis://:$(REDIS_PASSWORD)@weir-redis:6379"}
            - {name: WEIR_ADMIN_LISTEN, value: ":8089"}
            - {name: WEIR_LOG_FORMAT, value: json}
            - {name: GOMEMLIMIT, value: 450MiB}
          ports:
            - {name: proxy, containerPort: 8080}
            - {name: admin, containerPort: 8089}
          # Neither probe depends on Redis, so gateways stay in service during a Redis outage.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            limits: {memory: 512Mi} # change this limit together with GOMEMLIMIT, which sizes the memory budget
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policy, mountPath: /etc/weir, readOnly: true}
            - {name: state, mountPath: /var/lib/weir}
      volumes:
        - name: state # holds the writes that a container could not send to Redis before it stopped
          emptyDir: {}
        - name: policy
          configMap: {name: weir}
---
apiVersion: v1
kind: Service
metadata:
  name: weir
spec:
  selector: {app: weir}
  ports:
    - {name: http, port: 80, targetPort: proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weir
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: weir}
