# One Redis that saves usage every second. Limits are per node while it restarts.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weir-redis
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-redis
spec:
  replicas: 1
  selector:
    matchLabels: {app: weir-redis}
  strategy: {type: Recreate} # two pods would split the counters
  template:
    metadata:
      labels: {app: weir-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # the image's user, redis
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8-alpine
          args: [redis-server, --maxmemory, 256mb, --maxmemory-policy, noeviction, --appendonly, "yes", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: weir, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 640Mi}
            limits: {memory: 640Mi} # an AOF rewrite may copy every memory page
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: weir-redis}
---
apiVersion: v1
kind: Service
metadata:
  name: weir-redis
spec:
  selector: {app: weir-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weir-redis
spec:
  podSelector:
    matchLabels: {app: weir-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: weir}
      ports:
        - port: redis
