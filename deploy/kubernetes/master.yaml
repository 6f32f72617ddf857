# One master, which keeps its state on a volume.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvferry
data:
  # What nodes and servers give as the master's address.
  master: kvferry-master:50051
---
apiVersion: v1
kind: Service
metadata:
  name: kvferry-master
spec:
  # Clients connect to the pod itself, since a proxy could refuse them while the master runs.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kvferry-master
  ports:
    - {name: store, port: 50051}
    - {name: http, port: 9003}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvferry-master
spec:
  replicas: 1
  serviceName: kvferry-master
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
      containers:
        - name: master
          image: kvferry
          args:
            - master
            - --rpc_address=$(POD_IP)
            - --metrics_host=$(POD_IP)
            - --state_dir=/var/lib/kvferry/master
          env:
            - name: KVFERRY_TOKEN
              valueFrom:
                secretKeyRef: {name: kvferry, key: token}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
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
          volumeMounts:
            - {name: state, mountPath: /var/lib/kvferry}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
