# What the pods of all three roles share.
apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables such as TRANSOM_PORT
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: transom
          image: transom
          envFrom:
            - configMapRef: { name: transom }
            - secretRef: { name: transom }
          ports: [{ name: http, containerPort: 8000 }]
          # Three hours, since the first start may download a terabyte.
          startupProbe: { httpGet: { path: /live, port: http }, periodSeconds: 5, failureThreshold: 2160 }
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 2, timeoutSeconds: 2 }
          livenessProbe: { httpGet: { path: /live, port: http }, timeoutSeconds: 5 }
          # Time for Services to stop sending requests, before SIGTERM starts the drain.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
