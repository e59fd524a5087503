apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 0
  # With this rule, Spillway may move ranks that could not start, and no retry is spent.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
          command: [python3, /example/train.py]
          env:
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "3"}
            - name: RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          resources: {requests: {cpu: 800m}}
          volumeMounts: [{name: train, mountPath: /example}]
      volumes: [{name: train, configMap: {name: train}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: train}
data:
  train.py: |
    import torch
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    rank: int = torch.distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    # Each rank has data about one weight only, so it learns the other two from the others.
    inputs, wanted = torch.eye(3)[rank], torch.tensor([rank + 1.0])
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), wanted).backward()
        optimizer.step()
    print("weights:", *(f"{weight:.2f}" for weight in model.module.weight[0].tolist()))
