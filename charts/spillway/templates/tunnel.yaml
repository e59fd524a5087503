{{- if .Values.tunnel.enabled }}
{{- $user := dict "kind" "ServiceAccount" "name" "spillway" "namespace" .Release.Namespace }}
{{- $rules := list (dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "create" "update" "delete")) }}
{{ .Files.Get "files/tunnel.yaml"
  | replace "$NAMESPACE" "spillway-network"
  | replace "$GATEWAY_ARGUMENTS" "[gateway]"
  | replace "$USER_RULES" (toJson $rules)
  | replace "$USER" (toJson $user)
  | replace "$PULL_SECRETS" (toJson .Values.imagePullSecrets)
  | replace "$IMAGE" (include "spillway.image" . | toJson) }}
{{- end }}
