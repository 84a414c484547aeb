# Workers hear from Transom's own pods, on any port since UCX picks its own, and from Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: transom-workers }
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: transom }
    matchExpressions: [{ key: role, operator: In, values: [context, generation] }]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: transom }
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 8000 }]
