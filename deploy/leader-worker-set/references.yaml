# Tells kustomize where a LeaderWorkerSet names the ConfigMap, to whose name it adds a hash.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - { kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name }
      - { kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name }
