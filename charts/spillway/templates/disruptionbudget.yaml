{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spillway
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "spillway.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "spillway.selector" . | nindent 6 }}
{{- end }}
