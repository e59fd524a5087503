{{- if .Values.storageClass.create }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .Values.storageClass.name | quote }}
  labels: {{- include "spillway.labels" . | nindent 4 }}
provisioner: spillway.dev/peer
reclaimPolicy: {{ .Values.storageClass.reclaimPolicy }}
volumeBindingMode: WaitForFirstConsumer
allowedTopologies:
  - matchLabelExpressions: [{key: spillway.dev/virtual-node, values: ["true"]}]
{{- end }}
