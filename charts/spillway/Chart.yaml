apiVersion: v2
name: spillway
description: Shows other Kubernetes clusters as nodes of yours
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
keywords: [multicluster, virtual-kubelet, bursting]
