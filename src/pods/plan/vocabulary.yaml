# The dictionary for packed.rs: field names, defaults, and what admission, kubelets and we add to a pod.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    controller.kubernetes.io/pod-deletion-cost: "-100"
    spillway.dev/foreign-pod: '{"home":"","uid":""}'
    spillway.dev/home-name: ""
    spillway.dev/offered-at: ""
    spillway.dev/owned: '{"labels":["app.kubernetes.io/name"],"annotations":["downward.spillway.dev/name","downward.spillway.dev/namespace"]}'
    spillway.dev/sent: '{"images":{},"resources":""}'
  creationTimestamp: 2026-01-01T00:00:00Z
  generateName: ""
  generation: 1
  labels:
    app.kubernetes.io/name: ""
    batch.kubernetes.io/controller-uid: ""
    batch.kubernetes.io/job-name: ""
    controller-revision-hash: ""
    pod-template-hash: ""
    spillway.dev/home: ""
    spillway.dev/namespace: ""
    spillway.dev/peer: ""
    spillway.dev/source-uid: ""
    statefulset.kubernetes.io/pod-name: ""
  name: ""
  namespace: ""
  ownerReferences: [{apiVersion: apps/v1, blockOwnerDeletion: true, controller: true, kind: ReplicaSet, name: "", uid: ""}]
  resourceVersion: ""
  uid: ""
spec:
  containers:
    - args: [""]
      command: [""]
      env:
        - {name: "", value: ""}
        - {name: "", valueFrom: {configMapKeyRef: {key: "", name: ""}}}
        - {name: "", valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
        - {name: "", valueFrom: {secretKeyRef: {key: "", name: ""}}}
      envFrom: [{configMapRef: {name: ""}}, {secretRef: {name: ""}}]
      image: ""
      imagePullPolicy: IfNotPresent
      livenessProbe: &probe
        {failureThreshold: 3, httpGet: {path: /, port: 80, scheme: HTTP}, initialDelaySeconds: 5, periodSeconds: 10, successThreshold: 1, timeoutSeconds: 1}
      name: ""
      ports: [{containerPort: 80, name: "", protocol: TCP}]
      readinessProbe: *probe
      resources: &resources {limits: {cpu: "1", memory: 1Gi}, requests: {cpu: "1", memory: 1Gi}}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, readOnlyRootFilesystem: true}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
      volumeMounts: [{mountPath: /var/run/secrets/kubernetes.io/serviceaccount, name: kube-api-access-, readOnly: true}]
  dnsPolicy: ClusterFirst
  enableServiceLinks: true
  nodeName: spillway-
  nodeSelector: {spillway.dev/virtual-node: "true"}
  preemptionPolicy: PreemptLowerPriority
  priority: 0
  restartPolicy: Always
  schedulerName: default-scheduler
  securityContext: {fsGroup: 1, runAsNonRoot: true, runAsUser: 1, seccompProfile: {type: RuntimeDefault}}
  serviceAccount: default
  serviceAccountName: default
  terminationGracePeriodSeconds: 30
  tolerations:
    - {effect: NoExecute, key: node.kubernetes.io/not-ready, operator: Exists, tolerationSeconds: 300}
    - {effect: NoExecute, key: node.kubernetes.io/unreachable, operator: Exists, tolerationSeconds: 300}
    - {effect: NoSchedule, key: spillway.dev/virtual-node, operator: Equal, value: spillway-}
  volumes:
    - {configMap: {defaultMode: 420, name: ""}, name: ""}
    - {emptyDir: {}, name: ""}
    - {name: "", persistentVolumeClaim: {claimName: ""}}
    - {name: "", secret: {defaultMode: 420, secretName: ""}}
    - name: kube-api-access-
      projected:
        defaultMode: 420
        sources:
          - serviceAccountToken: {expirationSeconds: 3607, path: token}
          - configMap: {items: [{key: ca.crt, path: ca.crt}], name: kube-root-ca.crt}
          - downwardAPI: {items: [{fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}, path: namespace}]}
status:
  conditions:
    - {lastProbeTime: null, lastTransitionTime: 2026-01-01T00:00:00Z, observedGeneration: 1, status: "True", type: PodReadyToStartContainers}
    - {lastProbeTime: null, lastTransitionTime: 2026-01-01T00:00:00Z, status: "True", type: Initialized}
    - {status: "True", type: Ready}
    - {status: "True", type: ContainersReady}
    - {status: "True", type: PodScheduled}
  containerStatuses:
    - allocatedResources: {cpu: "1", memory: 1Gi}
      containerID: containerd://
      image: docker.io/library/
      imageID: docker.io/library/@sha256
      lastState: {}
      name: ""
      ready: true
      resources: *resources
      restartCount: 0
      started: true
      state: {running: {startedAt: 2026-01-01T00:00:00Z}}
      user: {linux: {gid: 0, supplementalGroups: [0], uid: 0}}
      volumeMounts: [{mountPath: /var/run/secrets/kubernetes.io/serviceaccount, name: kube-api-access-, readOnly: true, recursiveReadOnly: Disabled}]
  hostIP: ""
  hostIPs: [{ip: ""}]
  observedGeneration: 1
  phase: Running
  podIP: ""
  podIPs: [{ip: ""}]
  qosClass: Burstable
  startTime: 2026-01-01T00:00:00Z
