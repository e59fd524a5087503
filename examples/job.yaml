# Three ranks that need each other. An Indexed Job with a subdomain is a group, so they run on one cluster.
apiVersion: v1
kind: Service
metadata: {name: ranks}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: ranks}
---
apiVersion: batch/v1
kind: Job
metadata: {name: ranks}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    spec:
      subdomain: ranks
      restartPolicy: Never
      containers:
        - name: rank
          image: busybox:1
          command:
            - sh
            - -c
            - |
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
                for port in 7001 7002; do hostname | nc -l -p $port & done; wait
              else
                until hostname | nc ranks-0.ranks 700$JOB_COMPLETION_INDEX 2>/dev/null; do sleep 1; done
              fi | sed 's/^/heard from /'
          resources: {requests: {cpu: 800m}}
