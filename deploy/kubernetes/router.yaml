apiVersion: apps/v1
kind: Deployment
metadata: { name: transom-router }
spec:
  replicas: 2
  selector:
    matchLabels: { role: router }
  template:
    metadata:
      labels: { role: router }
    spec:
      containers:
        - name: transom
          args:
            - router
            - --context-url=http://transom-context:8000
            - --generation-url=http://transom-generation:8000
          resources:
            requests: { cpu: "1", memory: 2Gi, ephemeral-storage: 1Gi }
---
apiVersion: v1
kind: Service
metadata: { name: transom-router }
spec:
  selector: { role: router }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: transom-router }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { role: router }
