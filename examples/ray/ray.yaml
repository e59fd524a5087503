apiVersion: v1
kind: Service
metadata: {name: ray}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: ray}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: head}
spec:
  serviceName: ray
  selector: {matchLabels: {app: ray, role: head}}
  template:
    metadata:
      labels: {app: ray, role: head}
      annotations: {spillway.dev/own-placement: "true"}
    spec:
      containers:
        - name: head
          image: rayproject/ray:2.61.0
          command: [ray, start, --head, --block, --num-cpus=0, --include-dashboard=false, --disable-usage-stats]
          args: [--node-ip-address=head-0.ray, --object-store-memory=100000000]
          envFrom: [{secretRef: {name: ray}}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          volumeMounts: [{name: shuffle, mountPath: /example}]
      volumes: [{name: shuffle, configMap: {name: shuffle}}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: worker}
spec:
  replicas: 3
  serviceName: ray
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: ray, role: worker}}
  template:
    metadata:
      labels: {app: ray, role: worker}
    spec:
      containers:
        - name: worker
          image: rayproject/ray:2.61.0
          command: [ray, start, --block, --num-cpus=1, "--address=head-0.ray:6379"]
          args: [--node-ip-address=$(POD).ray, --object-store-memory=100000000]
          envFrom: [{secretRef: {name: ray}}]
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          resources: {requests: {cpu: "1"}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: shuffle}
data:
  shuffle.py: |
    import time
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    @ray.remote(num_returns=3)
    def split(part: int) -> list[list[int]]:
        numbers = range(part * 300_000, (part + 1) * 300_000)
        return [list(numbers[remainder::3]) for remainder in range(3)]

    @ray.remote
    def add(*pieces: list[int]) -> int:
        return sum(map(sum, pieces))

    ray.init("head-0.ray:6379", _node_ip_address="head-0.ray")
    while len(workers := [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]) < 3:
        time.sleep(1)
    # Each worker takes a piece from every other.
    places = [{"scheduling_strategy": NodeAffinitySchedulingStrategy(worker, soft=False)} for worker in workers[:3]]
    pieces = [split.options(**place).remote(part) for part, place in enumerate(places)]
    sums = [add.options(**place).remote(*column) for place, column in zip(places, zip(*pieces))]
    print(f"total={sum(ray.get(sums))}")
