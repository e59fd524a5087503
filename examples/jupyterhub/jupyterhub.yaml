apiVersion: v1
kind: ServiceAccount
metadata: {name: hub}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: hub}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: ServiceAccount, name: hub}]
---
apiVersion: v1
kind: Service
metadata: {name: hub}
spec:
  selector: {app: hub}
  ports: [{port: 8081}]
---
apiVersion: v1
kind: Pod
metadata:
  name: hub
  labels: {app: hub}
  annotations: {spillway.dev/own-placement: "true"}
spec:
  serviceAccountName: hub
  containers:
    - name: hub
      image: jupyterhub-kubespawner:6.1
      command: [jupyterhub, -f, /example/jupyterhub_config.py]
      env: [{name: ADMIN_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}]
      volumeMounts: [{name: hub, mountPath: /example}]
  volumes: [{name: hub, configMap: {name: hub}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: hub}
data:
  jupyterhub_config.py: |
    import os

    c.JupyterHub.authenticator_class = "null"
    c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
    c.JupyterHub.hub_bind_url = "http://0.0.0.0:8081"
    c.JupyterHub.hub_connect_url = "http://hub:8081"
    c.JupyterHub.services = [{"name": "admin", "api_token": os.environ["ADMIN_TOKEN"]}]
    c.JupyterHub.load_roles = [{"name": "starter", "services": ["admin"], "scopes": ["admin:users", "admin:servers", "access:servers"]}]
    c.KubeSpawner.image = "jupyterhub-kubespawner:6.1"
    c.KubeSpawner.cmd = ["jupyterhub-singleuser", "--allow-root"]
    c.KubeSpawner.notebook_dir = "/work"
    c.KubeSpawner.http_timeout = 100
    c.KubeSpawner.storage_pvc_ensure = True
    c.KubeSpawner.storage_class = "spillway"
    c.KubeSpawner.storage_capacity = "1Gi"
    c.KubeSpawner.volumes = [{"name": "work", "persistentVolumeClaim": {"claimName": "{pvc_name}"}}]
    c.KubeSpawner.volume_mounts = [{"name": "work", "mountPath": "/work"}]
