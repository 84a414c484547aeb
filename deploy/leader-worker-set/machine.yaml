# What the machines of both roles' workers share, beyond ../kubernetes/pod.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
  annotations: { config.kubernetes.io/local-config: "true" }
spec:
  template:
    spec:
      containers:
        - name: transom
          env: # The controller puts its LWS_ variables before these.
            - { name: TRANSOM_NNODES, value: $(LWS_GROUP_SIZE) }
            - { name: TRANSOM_NODE_RANK, value: $(LWS_WORKER_INDEX) }
            - { name: TRANSOM_MASTER_ADDR, value: $(LWS_LEADER_ADDRESS) }
          resources:
            requests: { cpu: "32", memory: 128Gi, ephemeral-storage: 800Gi } # the cache volume holds the weights
            limits: { nvidia.com/gpu: 8 }
