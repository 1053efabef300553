apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kernelgen-valkey
spec:
  serviceName: kernelgen-valkey
  selector:
    matchLabels: {app: kernelgen-valkey}
  template:
    metadata:
      labels: {app: kernelgen-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          # Artifacts expire and tuning records do not, so volatile-lru evicts only artifacts.
          args: [valkey-server, --dir, /data, --appendonly, "yes", --maxmemory, 512mb, --maxmemory-policy, volatile-lru]
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 640Mi}
            limits: {memory: 1Gi}
          readinessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kernelgen-valkey
spec:
  clusterIP: None
  selector: {app: kernelgen-valkey}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kernelgen-valkey
spec:
  podSelector:
    matchLabels: {app: kernelgen-valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kernelgen}
      ports:
        - port: 6379
