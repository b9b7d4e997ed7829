# vLLM with the pool as a sidecar, so that the cache outlives a restart of the engine's container.
# It needs Kubernetes 1.29. A test parses this file; it has not been run on a cluster.
apiVersion: v1
kind: Pod
metadata:
  name: vllm-kvplug
spec:
  securityContext:
    runAsUser: 1000 # The same in both containers: no other user can connect.
  volumes:
    - name: socket # The memory is passed over the socket, so no /dev/shm is shared.
      emptyDir: {}
  initContainers:
    - name: pool
      restartPolicy: Always
      image: YOUR_IMAGE # With vLLM and vllm-kvplug installed.
      command: [kvplug, serve, --pool-size, 64GiB, --metrics, "0.0.0.0:19400"]
      env: &environment
        - { name: KVPLUG_SOCKET, value: /run/kvplug/pool.sock }
        - { name: HOME, value: /tmp }
      volumeMounts: &mounts
        - { name: socket, mountPath: /run/kvplug }
      ports:
        - { name: pool-metrics, containerPort: 19400 }
      startupProbe:
        exec:
          command: [kvplug, stats, --json]
        periodSeconds: 2
        timeoutSeconds: 15
        failureThreshold: 60
      resources:
        limits:
          memory: 72Gi # The pool's pages are charged here.
  containers:
    - name: vllm
      image: YOUR_IMAGE
      command:
        - vllm
        - serve
        - Qwen/Qwen3.5-27B
        - --enable-prefix-caching
        - --kv-transfer-config
        - >-
          {"kv_connector": "KVPlugConnector", "kv_role": "kv_both",
          "kv_connector_extra_config": {"autostart": false}}
      env: *environment
      volumeMounts: *mounts
      ports:
        - { name: http, containerPort: 8000 }
      resources:
        limits:
          nvidia.com/gpu: 1
