apiVersion: v1
kind: Service
metadata:
  name: spillway-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "spillway.labels" . | nindent 4 }}
spec:
  selector: {{- include "spillway.selector" . | nindent 4 }}
  ports: [{name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}]
{{- with .Values.metrics }}
{{- if .serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: spillway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .serviceMonitor.labels (include "spillway.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "spillway.selector" $ | nindent 6 }}
  endpoints: [{port: metrics}]
{{- end }}
{{- if .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: spillway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .prometheusRule.labels (include "spillway.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: spillway-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .dashboard.labels (include "spillway.labels" $ | fromYaml) | toYaml | nindent 4 }}
data:
  spillway.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
