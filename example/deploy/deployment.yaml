apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: orders
  strategy:
    type: RollingUpdate
    # An old pod is stopped only after a new one is ready.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: orders
    spec:
      # DRAIN_TIMEOUT (25s) and five seconds to spare. There is no preStop sleep:
      # DRAIN_DELAY does that job, inside the budget.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: orders
          image: orders:1 # replace with the name that you pushed
          ports:
            - name: http
              containerPort: 8080
            - name: admin
              containerPort: 8081
          env:
            # Replicas must share a broker and a database, so these two are required.
            - name: NATS_URL
              valueFrom:
                secretKeyRef: {name: orders, key: NATS_URL}
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef: {name: orders, key: DATABASE_URL}
            - name: REDIS_URL
              valueFrom:
                secretKeyRef: {name: orders, key: REDIS_URL, optional: true}
            # It turns on the operator's routes, on the admin port.
            - name: ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: orders, key: ADMIN_TOKEN, optional: true}
          # The admin port opens first and closes last, so it answers through a
          # slow start and through the whole stop.
          startupProbe:
            httpGet: {path: /health/startup, port: admin}
            periodSeconds: 1
            failureThreshold: 60 # longer than fx.StartTimeout, whose error says more
          livenessProbe:
            httpGet: {path: /health/live, port: admin}
            periodSeconds: 10
            timeoutSeconds: 3
            failureThreshold: 3
          # After a fatal error only this probe takes the pod out of the Service.
          # The stop gives it one DRAIN_DELAY (5s) to fail, and routing another.
          readinessProbe:
            httpGet: {path: /health/ready, port: admin}
            periodSeconds: 1
            timeoutSeconds: 1
            failureThreshold: 3
          # fxfatal writes the cause of a failure to /dev/termination-log. A crash of
          # the runtime leaves that file empty, and this shows the end of the log instead.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
