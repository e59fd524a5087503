apiVersion: v1
kind: ServiceAccount
metadata: {name: spark}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: spark}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: ServiceAccount, name: spark}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: submit}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: spark
      containers:
        - name: submit
          image: apache/spark:4.0.1
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: DRIVER_AT_HOME, value: "true"}
          command:
            - /opt/spark/bin/spark-submit
            - --master=k8s://https://kubernetes.default.svc
            - --deploy-mode=cluster
            - --conf=spark.executor.instances=2
            - --conf=spark.kubernetes.namespace=$(NAMESPACE)
            - --conf=spark.kubernetes.container.image=apache/spark:4.0.1
            - --conf=spark.kubernetes.authenticate.driver.serviceAccountName=spark
            - --conf=spark.kubernetes.driver.pod.name=driver
            - --conf=spark.kubernetes.driver.annotation.spillway.dev/own-placement=$(DRIVER_AT_HOME)
            - local:///opt/spark/examples/src/main/python/pi.py
            - "10"
