# A pod with any of these may be a member of a group, so the webhook must gate it.
# A unit test in src/model/pod/membership.rs holds this list and the code together.
labels:
  - spillway.dev/group
  - jobset.sigs.k8s.io/jobset-name
  - leaderworkerset.sigs.k8s.io/name
  - training.kubeflow.org/job-name
  - kueue.x-k8s.io/pod-group-name
  - scheduling.x-k8s.io/pod-group
  - ray.io/cluster
  - spark-app-selector
  - dask.org/cluster-name
annotations:
  - spillway.dev/group-size
  - kueue.x-k8s.io/pod-group-name
  - scheduling.k8s.io/group-name
  - pod-group-name
# These count only on a pod that has a subdomain.
annotationsWithSubdomain:
  - batch.kubernetes.io/job-completion-index
specFields:
  - schedulingGroup
  - workloadRef
schedulerNames:
  - kai-scheduler
