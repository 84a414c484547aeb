apiVersion: apps/v1
kind: Deployment
metadata: { name: transom-context }
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # there may be no spare GPU
  selector:
    matchLabels: { role: context }
  template:
    metadata:
      labels: { role: context }
    spec:
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      containers:
        - name: transom
          args: [context]
          resources:
            requests: { cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi } # the cache volume holds the weights
            limits: { nvidia.com/gpu: 1 }
---
apiVersion: v1
kind: Service
metadata: { name: transom-context }
spec:
  clusterIP: None # its name resolves to every ready pod
  selector: { role: context }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: transom-context }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { role: context }
