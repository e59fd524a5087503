# An ordinary app: nothing in it knows of Spillway. Each replica asks for one CPU, so that
# a small home cluster fills up and the rest overflow.
apiVersion: v1
kind: ConfigMap
metadata: {name: shop}
data: {GREETING: Hello}
---
apiVersion: v1
kind: Secret
metadata: {name: shop}
stringData: {COUPON: SPILL10}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 3
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: web
          image: busybox:1
          command: [sh, -c, 'echo "$GREETING from $(hostname) on $NODE; your coupon is $COUPON" >/tmp/index.html; exec httpd -f -v -p 8080 -h /tmp']
          envFrom: [{configMapRef: {name: shop}}, {secretRef: {name: shop}}]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 2}
          resources:
            requests: {cpu: "1", memory: 16Mi}
