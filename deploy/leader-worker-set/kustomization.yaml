# The fleet of ../kubernetes, with workers that each span two machines of 8 GPUs. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, context.yaml, generation.yaml]
configurations: [references.yaml]
configMapGenerator:
  - name: transom
    behavior: merge
    literals:
      - TRANSOM_MODEL=deepseek-ai/DeepSeek-V3.2
patches:
  - { path: machine.yaml, target: { kind: Deployment, name: transom-(context|generation) } }
  - target: { kind: Deployment, name: transom-context }
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [context, --pipeline-parallel-size=2, --tensor-parallel-size=8]
  - target: { kind: Deployment, name: transom-generation }
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [generation, --data-parallel-size=8, --tensor-parallel-size=2, --enable-expert-parallel]
  # Only a worker's first machine takes requests.
  - target: { kind: Service, name: transom-(context|generation) }
    patch: |
      apiVersion: v1
      kind: Service
      metadata: { name: any }
      spec:
        selector: { leaderworkerset.sigs.k8s.io/worker-index: "0" }
# The workers' Deployments are not applied. They only lend their pods to the LeaderWorkerSets.
replacements:
  - source: { kind: Deployment, name: transom-context, fieldPath: spec.template.spec }
    targets:
      - select: { kind: LeaderWorkerSet, name: transom-context-machines }
        fieldPaths:
          - spec.leaderWorkerTemplate.leaderTemplate.spec
          - spec.leaderWorkerTemplate.workerTemplate.spec
  - source: { kind: Deployment, name: transom-generation, fieldPath: spec.template.spec }
    targets:
      - select: { kind: LeaderWorkerSet, name: transom-generation-machines }
        fieldPaths:
          - spec.leaderWorkerTemplate.leaderTemplate.spec
          - spec.leaderWorkerTemplate.workerTemplate.spec
