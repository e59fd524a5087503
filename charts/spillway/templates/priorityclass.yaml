{{- if not .Values.priorityClassName }}
{{- /* GKE admits the system classes outside kube-system only with a quota, so this has the highest value below them. */}}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: spillway
  labels: {{- include "spillway.labels" . | nindent 4 }}
value: 1000000000
description: Keeps Spillway's own pods running when this cluster is full, which is when they are needed.
{{- end }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: spillway-stand-in
  labels: {{- include "spillway.labels" . | nindent 4 }}
# Ordinary pods preempt these. By default, cluster-autoscaler ignores only pods below -10.
value: -9
preemptionPolicy: Never
description: For the pods that show this cluster's autoscaler what a waiting group needs. They never run.
