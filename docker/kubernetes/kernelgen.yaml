apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelgen
spec:
  replicas: 2
  selector:
    matchLabels: {app: kernelgen}
  template:
    metadata:
      labels: {app: kernelgen}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or Kubernetes sets variables that start with KERNELGEN_
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: kernelgen}
      containers:
        - name: kernelgen
          image: kernelgen
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: kernelgen} # KERNELGEN_SIGNING_KEY, KERNELGEN_TOKENS, KERNELGEN_WRITE_TOKENS
          env:
            - {name: KERNELGEN_REDIS_URL, value: "redis://kernelgen-valkey:6379"}
            - {name: KERNELGEN_WORKERS, value: "2"}
            - {name: KERNELGEN_CACHE_SIZE, value: 1GiB}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 15
          lifecycle:
            preStop: # keep answering until the Service has stopped sending here
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kernelgen
spec:
  selector: {app: kernelgen}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kernelgen
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: kernelgen}
