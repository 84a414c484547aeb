# docs/deploy.md has the two steps that come before `kubectl apply -k deploy/kubernetes`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [router.yaml, context.yaml, generation.yaml, policies.yaml]
labels:
  - pairs: { app.kubernetes.io/name: transom }
    includeSelectors: true
images:
  - { name: transom, newTag: "0.1.0" }
configMapGenerator:
  - name: transom
    literals:
      - TRANSOM_MODEL=EleutherAI/gpt-neo-125m
      - TRANSOM_HOST=0.0.0.0
      - TRANSOM_LOG_FORMAT=json
      - TRANSOM_DRAIN_TIMEOUT=100
      - UCX_NET_DEVICES=eth0
patches:
  - { path: pod.yaml, target: { kind: Deployment } }
