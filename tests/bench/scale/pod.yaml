# The pod of every case. Kubernetes adds the default service account's token.
metadata:
  labels:
    app.kubernetes.io/name: checkout
    app.kubernetes.io/component: api
    app.kubernetes.io/part-of: storefront
    app.kubernetes.io/version: 4.12.7
    team: payments
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9102"
    checksum/config: 9c1185a5c5e9fc54612808977ee8f548b2258d31d2f0a7b1c6e4e3f5a8b7c9d0
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: checkout
      image: busybox:1
      command: [sh, -c, "echo ok >/tmp/healthz; httpd -p 8080 -h /tmp; trap 'exit 0' TERM; sleep 86400 & wait"]
      ports: [{name: http, containerPort: 8080}, {name: metrics, containerPort: 9102}]
      env:
        - {name: LOG_LEVEL, value: info}
        - {name: INVENTORY_URL, value: "http://inventory.storefront.svc.cluster.local:8080/v2"}
        - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector.telemetry.svc.cluster.local:4317"}
        - {name: OTEL_RESOURCE_ATTRIBUTES, value: "service.name=checkout,deployment.environment=production"}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: CURRENCY, valueFrom: {configMapKeyRef: {name: settings, key: currency}}}
        - {name: DATABASE_PASSWORD, valueFrom: {secretKeyRef: {name: database, key: password}}}
      resources: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 256Mi}}
      livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 10}
      readinessProbe: {httpGet: {path: /healthz, port: http}}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: settings, mountPath: /etc/checkout, readOnly: true}, {name: scratch, mountPath: /tmp}]
  volumes:
    - {name: settings, configMap: {name: settings}}
    - {name: scratch, emptyDir: {}}
