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
