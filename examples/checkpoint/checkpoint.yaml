apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: state}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  backoffLimit: 0
  # An eviction costs no retry.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata: {labels: {app: train}}
    spec:
      restartPolicy: Never
      volumes: [{name: state, persistentVolumeClaim: {claimName: state}}]
      containers:
        - name: train
          image: busybox:1
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: state, mountPath: /state}]
          command:
            - sh
            - -c
            - |
              trap 'exit 1' TERM
              step=$(cat /state/step 2>/dev/null || echo 0)
              echo "starting at step $step"
              while [ "$step" -lt 600 ]; do
                sleep 1
                step=$((step + 1))
                echo "$step" >/state/next && mv /state/next /state/step
              done
