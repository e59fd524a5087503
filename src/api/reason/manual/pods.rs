//! The reasons about a pod that has been sent to a peer.

use super::{Entry, Reason, Section};

pub(super) const SECTION: Section = Section {
    title: "Pods on a peer",
    introduction: "All of these show on the pod at home. \"Status\" is its `status.reason`, which comes with a Warning \
        Event.",
    entries: &[
        Entry {
            reason: Reason::BackOff,
            shown_in: "Status",
            cause: "The peer keeps losing or rejecting the pod, so its next replacement there waits.",
            remedy: "Find in the pod's Events, or on the peer, what evicts or rejects it.",
        },
        Entry {
            reason: Reason::DaemonSetPod,
            shown_in: "Status",
            cause: "A DaemonSet's pod is bound to a virtual node, and such pods are never offloaded.",
            remedy: "Give the DaemonSet a required node affinity with the key `type`, the operator `NotIn` and the \
                value `virtual-kubelet`.",
        },
        Entry {
            reason: Reason::Deferred,
            shown_in: "`PodResizePending` condition",
            cause: "The pod's new size would exceed the namespace's limit on that peer, or its cost ceiling.",
            remedy: "Wait for other pods to end, or raise the NamespaceOffloading's `spec.limits` or \
                `spec.maxCostPerHour`.",
        },
        Entry {
            reason: Reason::DownwardAPIDiffers,
            shown_in: "Event",
            cause: "The pod's annotations are too large to be repeated for the downward API. It shows those of the pod \
                on the peer, with Spillway's and the peer's among them.",
            remedy: "Make the annotations smaller, or have the program ignore the further ones.",
        },
        Entry {
            reason: Reason::DrainBlocked,
            shown_in: "Event",
            cause: "The pod must leave its peer, and a PodDisruptionBudget forbids the eviction.",
            remedy: "Make room for its replicas elsewhere, relax the budget, or delete the pod.",
        },
        Entry {
            reason: Reason::ForeignNodeNotReady,
            shown_in: "`Ready` condition",
            cause: "The pod's node on the peer is not ready.",
            remedy: "Wait for the peer to evict the pod, or tell its admin.",
        },
        Entry {
            reason: Reason::ForeignPodLeaving,
            shown_in: "`Ready` condition",
            cause: "The peer is removing the pod, as in a drain of its node.",
            remedy: "Wait for its replacement.",
        },
        Entry {
            reason: Reason::ForeignPodLost,
            shown_in: "Status, and `DisruptionTarget` condition",
            cause: "The pod was removed on the peer before it finished.",
            remedy: "Let its controller make another. A Job's `podFailurePolicy` can ignore `DisruptionTarget`.",
        },
        Entry {
            reason: Reason::ForeignPodReplaced,
            shown_in: "Event; `Ready` is false meanwhile",
            cause: "The pod was replaced on the peer, which counts as a restart. The earlier containers' logs and \
                `emptyDir` volumes are gone.",
            remedy: "If it recurs, ask the peer's admin what evicts or deletes pods there.",
        },
        Entry {
            reason: Reason::ForeignQueued,
            shown_in: "Status",
            cause: "The pod has waited more than 10 s for the peer's queue to admit it.",
            remedy: "Wait, or ask the peer's admin about the LocalQueue in the ForeignCluster's `spec.queue`.",
        },
        Entry {
            reason: Reason::ForeignRefused,
            shown_in: "Status, or an Event; GroupPlacement",
            cause: "The peer refused the pod or did not hold room for it, or would drop one of its fields. The message \
                has the peer's words.",
            remedy: "A reserved pod or a stateless replica tries another site by itself. Otherwise change the pod, or \
                ask the peer's admin for the quota, term or Kubernetes version that it needs.",
        },
        Entry {
            reason: Reason::ForeignUnschedulable,
            shown_in: "Status",
            cause: "The peer's scheduler finds no node for the pod. The message has its words.",
            remedy: "Add room on the peer, or change the pod's requests or constraints. A stateless replica that \
                Spillway placed is handed back by itself.",
        },
        Entry {
            reason: Reason::HandedBack,
            shown_in: "Event; `DisruptionTarget` condition",
            cause: "The peer did not start the pod in time, so it was deleted, and its replacement can go elsewhere.",
            remedy: "The pod's earlier Events say what held it up. To give the peer longer, raise the ForeignCluster's \
                `spec.handBackAfterSeconds`.",
        },
        Entry {
            reason: Reason::HostnameMayChange,
            shown_in: "Event",
            cause: "The pod's name has a dot and is no valid hostname, so a replacement on the peer would have another \
                hostname.",
            remedy: "Set the pod's `spec.hostname`.",
        },
        Entry {
            reason: Reason::Infeasible,
            shown_in: "`PodResizePending` condition",
            cause: "The peer refused the pod's new size, or is older than Kubernetes 1.33 and cannot resize pods.",
            remedy: "Undo the resize, or replace the pod with one of the new size.",
        },
        Entry {
            reason: Reason::LimitReached,
            shown_in: "Status",
            cause: "Starting the pod would exceed the namespace's limit on that peer, or its cost ceiling.",
            remedy: "Wait for other pods to end, or raise the NamespaceOffloading's `spec.limits` or \
                `spec.maxCostPerHour`.",
        },
        Entry {
            reason: Reason::NodeRetired,
            shown_in: "Status",
            cause: "The pod's virtual node is being removed, since its pool was removed or the ForeignCluster is being \
                deleted. Its pods are evicted.",
            remedy: "Let the pod's controller replace it, or put the pool back in `spec.pools`.",
        },
        Entry {
            reason: Reason::OutageOutlasted,
            shown_in: "Status; `DisruptionTarget` condition",
            cause: "The pod was failed, since its peer was silent for longer than it tolerates. It may still run \
                there, and is stopped once the peer is back.",
            remedy: "To wait longer next time, raise the NamespaceOffloading's `spec.outageToleranceSeconds`, or the \
                pod's own toleration.",
        },
        Entry {
            reason: Reason::PeerUnreachable,
            shown_in: "`Ready` condition",
            cause: "The peer's API does not answer, so it is not known whether the pod still works.",
            remedy: "Run `spillway status`, which says why the peer is not Ready.",
        },
        Entry {
            reason: Reason::PredecessorLingers,
            shown_in: "Status",
            cause: "An earlier pod of this name, or an earlier copy of an object that the pod needs, is still being \
                deleted on the peer.",
            remedy: "If this lasts, remove that object's finalizers on the peer.",
        },
        Entry {
            reason: Reason::PriorityNotMapped,
            shown_in: "Event",
            cause: "The pod's `priorityClassName` does not apply on the peer.",
            remedy: "Map it to one of the peer's classes in the ForeignCluster's `spec.classes.priority`.",
        },
        Entry {
            reason: Reason::SchedulerNotUsed,
            shown_in: "Event",
            cause: "The pod's `schedulerName` chose only the virtual node. On the peer, the default scheduler chooses \
                the real one.",
            remedy: "To use another there, set the ForeignCluster's `spec.schedulerName`.",
        },
        Entry {
            reason: Reason::TokenOwnerDiffers,
            shown_in: "Event",
            cause: "On a peer, the service account token files belong to root, so every user in the container may read them.",
            remedy: "Set the pod's `securityContext.fsGroup`.",
        },
        Entry {
            reason: Reason::TokenUnavailable,
            shown_in: "Status",
            cause: "Home's API server gives no token for the pod's service account.",
            remedy: "Create the ServiceAccount if it is gone, or remove the refusal that the message quotes.",
        },
        Entry {
            reason: Reason::TokensWithheld,
            shown_in: "Event, also on a token Secret",
            cause: "The pod gets no service account token, or the Secret is not copied, since the ForeignCluster's \
                `spec.homeApi.sendTokens` is false.",
            remedy: "If the pod needs no token, set `automountServiceAccountToken: false`. Otherwise run it elsewhere, \
                or set `sendTokens` to true.",
        },
        Entry {
            reason: Reason::TooManyServices,
            shown_in: "Status",
            cause: "The environment variables for the namespace's Services exceed 1 MiB.",
            remedy: "Set `enableServiceLinks: false` on the pod.",
        },
        Entry {
            reason: Reason::UnsupportedField,
            shown_in: "Status",
            cause: "The pod is bound to a virtual node, and has a field that cannot work on a peer, such as a \
                `hostPath` volume or `hostNetwork`.",
            remedy: "Remove the field, or keep the pod off virtual nodes. For the host's namespaces, set the \
                ForeignCluster's `spec.allowHostNamespaces`.",
        },
    ],
};
