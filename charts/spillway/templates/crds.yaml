{{/* Templates, not the chart's crds/ folder, so that `helm upgrade` upgrades them. */}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $definition := $.Files.Get $path | fromYaml }}
{{- $_ := set $definition.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false") }}
---
{{ toYaml $definition }}
{{- end }}
