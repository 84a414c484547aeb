apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
# The controller makes a Service of this name, in which a worker's machines find the first.
metadata: { name: transom-context-machines }
spec:
  replicas: 2 # workers
  startupPolicy: LeaderCreated # the first machine is ready only once the others have come
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: { maxSurge: 0, maxUnavailable: 1 } # there may be no spare GPUs
  leaderWorkerTemplate:
    size: 2 # machines in each
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: { app.kubernetes.io/name: transom, role: context }
        annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
      spec: {} # from kustomization.yaml
    workerTemplate: # the same, but with no metrics to scrape
      metadata:
        labels: { app.kubernetes.io/name: transom, role: context }
      spec: {}
