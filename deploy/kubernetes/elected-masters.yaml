# Two masters, of which an etcd of yours elects one. They keep their state in that etcd.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvferry
data:
  # The servers of your etcd, with commas between them. Nodes and servers give this as the
  # master's address.
  master: etcd://etcd:2379
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvferry-master
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry-master
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvferry-master
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9003"
    spec:
      terminationGracePeriodSeconds: 10
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kvferry-master
      containers:
        - name: master
          image: kvferry
          args:
            - master
            - --rpc_address=$(POD_IP)
            - --metrics_host=$(POD_IP)
            - --enable_ha
            - --etcd_endpoints=$(MASTER)
          env:
            - name: KVFERRY_TOKEN
              valueFrom:
                secretKeyRef: {name: kvferry, key: token}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: MASTER
              valueFrom:
                configMapKeyRef: {name: kvferry, key: master}
          ports:
            - {name: store, containerPort: 50051}
            - {name: http, containerPort: 9003}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            # A million keys of 100 bytes take about 400 MB.
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvferry-master
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry-master
