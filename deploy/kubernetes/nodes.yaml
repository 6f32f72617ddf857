# Nodes, each of which lends memory and a disk to the pool.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvferry-node
spec:
  replicas: 2
  # Nothing looks a node up by name, so no such Service is needed.
  serviceName: kvferry-node
  podManagementPolicy: Parallel
  # A rolling restart leaves each node time to bring its disk's objects back.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry-node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvferry-node
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9300"
    spec:
      # On SIGTERM a node writes out and moves its objects, for up to 25 s.
      terminationGracePeriodSeconds: 40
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
              app.kubernetes.io/name: kvferry-node
      containers:
        - name: node
          image: kvferry
          args:
            - node
            - --master=$(MASTER)
            - --host=$(POD_IP)
            - --global_segment_size=1GB
            - --disk=/var/lib/kvferry/disk
            - --enable_http_server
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
            - {name: http, containerPort: 9300}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            # The segment, and 1Gi for the rest. Raise the two together.
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: disk, mountPath: /var/lib/kvferry}
  volumeClaimTemplates:
    - metadata:
        name: disk
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvferry-node
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry-node
