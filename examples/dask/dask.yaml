apiVersion: v1
kind: Service
metadata: {name: scheduler}
spec:
  selector: {app: dask-scheduler}
  ports: [{name: tcp, port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler}
spec:
  selector: {matchLabels: {app: dask-scheduler}}
  template:
    metadata:
      labels: {app: dask-scheduler}
      annotations: {spillway.dev/own-placement: "true"}
    spec:
      containers:
        - name: scheduler
          image: daskdev/dask:2026.11.0
          command: [dask, scheduler, --no-dashboard]
          args:
            - --preload
            - |
              from dask.distributed import Scheduler

              def dask_setup(scheduler: Scheduler) -> None:
                  """Passes on the workers' names. By default it passes on the addresses that they have at home."""
                  coerce = scheduler.coerce_address
                  scheduler.coerce_address = lambda address, resolve=True: coerce(address, resolve=False)
---
apiVersion: v1
kind: Service
metadata: {name: workers}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: dask-worker}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: worker}
spec:
  replicas: 3
  serviceName: workers
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: dask-worker}}
  template:
    metadata:
      labels: {app: dask-worker}
    spec:
      containers:
        - name: worker
          image: daskdev/dask:2026.11.0
          command: [dask, worker, "tcp://scheduler:8786", --nthreads=1, --no-dashboard, --no-nanny]
          args: ["--listen-address=tcp://0.0.0.0:9000", "--contact-address=tcp://$(POD).workers:9000"]
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          resources: {requests: {cpu: "1"}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: shuffle}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: client
          image: daskdev/dask:2026.11.0
          command: [python, -c]
          args:
            - |
              import dask.dataframe, pandas
              from dask.distributed import Client

              client = Client("tcp://scheduler:8786", timeout=120)
              client.wait_for_workers(3)
              rows = pandas.DataFrame({"key": [n % 1000 for n in range(300_000)], "value": range(300_000)})
              shuffled = dask.dataframe.from_pandas(rows, npartitions=24).shuffle("key")
              sums = shuffled.map_partitions(lambda part: part.groupby("key").value.sum()).compute()
              print(f"keys={len(sums)} total={sums.sum()}")
