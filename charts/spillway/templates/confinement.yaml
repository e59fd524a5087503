{{- if .Values.confinement.enabled }}
{{/* RBAC cannot say "only its own nodes". This does for the operator what NodeRestriction does for a kubelet. */}}
{{- $placed := `'spillway.dev/offer' in oldObject.metadata.?annotations.orValue({})` }}
{{- $podRule := printf `(
  request.?subResource.orValue('') == 'binding' ? object.target.name.startsWith('spillway-') :
  request.operation == 'CREATE'
    ? object.metadata.name.startsWith('spillway-stand-in-') && !has(object.spec.volumes) && !has(object.spec.initContainers) &&
      object.spec.containers.all(c, c.image == 'spillway.invalid/stand-in' && c.imagePullPolicy == 'Never') :
  request.operation == 'UPDATE' && request.?subResource.orValue('') == ''
    ? (oldObject.spec.?nodeName.orValue('spillway-').startsWith('spillway-') || %s) && object.spec.containers == oldObject.spec.containers &&
      object.spec.?initContainers.orValue([]) == oldObject.spec.?initContainers.orValue([])
    : oldObject.spec.?nodeName.orValue('').startsWith('spillway-') || %s || oldObject.metadata.name.startsWith('spillway-stand-in-'))` $placed $placed | replace "\n" "" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: spillway
  labels: {{- include "spillway.labels" . | nindent 4 }}
spec:
  matchConditions:
    # An API server converts the objects for CEL once to match, and three more times to validate. Pods are many and
    # large, so a write to one that keeps the rule does not match.
    - name: operator
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:spillway' &&
        (request.resource.resource != 'pods' || !{{ $podRule }})
  matchConstraints:
    resourceRules:
      - apiGroups: ["", coordination.k8s.io, certificates.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources:
          [nodes, nodes/status, pods, pods/binding, pods/status, persistentvolumes, namespaces, serviceaccounts/token, leases,
           certificatesigningrequests, certificatesigningrequests/approval]
  variables:
    - {name: resource, expression: request.resource.resource}
    - {name: subject, expression: "oldObject != null ? oldObject : object"}
  validations:
    - message: the operator may write only its virtual nodes and their leases
      expression: >-
        !(variables.resource in ['nodes', 'leases']) || variables.subject.metadata.name.startsWith('spillway-')
    - message: the operator may change only the pods of virtual nodes, those that it has placed, its stand-ins, and the placement of unbound ones
      expression: >-
        variables.resource != 'pods' ||
        {{ $podRule }}
    - message: the operator may write only the volumes that stand for data on a peer
      expression: >-
        variables.resource != 'persistentvolumes' || variables.subject.spec.?csi.?driver.orValue('') == 'peer.spillway.dev'
    - message: the operator may change only the placement label of a namespace
      expression: >-
        variables.resource != 'namespaces' ||
        (object.metadata.?annotations.orValue({}) == oldObject.metadata.?annotations.orValue({}) &&
         [object, oldObject].all(o, o.metadata.labels.all(k, k == 'spillway.dev/placement' ||
           object.metadata.labels[?k] == oldObject.metadata.labels[?k])))
    - message: the operator may request only tokens that are bound to a pod
      expression: >-
        variables.resource != 'serviceaccounts' || object.spec.?boundObjectRef.?kind.orValue('') == 'Pod'
    - message: the operator may approve or delete only its own signing requests
      expression: >-
        variables.resource != 'certificatesigningrequests' || oldObject == null ||
        oldObject.spec.username == request.userInfo.username
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: spillway
  labels: {{- include "spillway.labels" . | nindent 4 }}
spec:
  policyName: spillway
  validationActions: [Deny]
{{- end }}
