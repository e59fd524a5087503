//! The reasons about a peer as a whole: its connection, its account and its virtual nodes.

use super::{Entry, Reason, Section};

pub(super) const SECTION: Section = Section {
    title: "Peers",
    introduction: "Conditions without an object's name are a ForeignCluster's. Its `Ready` repeats the reason of a \
        false `Connected`, `Schedulable` or `NodesReady`, and gives a Warning Event for each new one.",
    entries: &[
        Entry {
            reason: Reason::Abandoned,
            shown_in: "Event on the ForeignCluster",
            cause: "The peer was removed by force, so this cluster's namespaces are still there, with any pods and \
                data in them.",
            remedy: "On the peer, run the `kubectl delete namespaces` command in the message. Retained volumes stay \
                until its admin runs `spillway invite ACCOUNT --revoke --delete-data`.",
        },
        Entry {
            reason: Reason::Available,
            shown_in: "`MetricsAvailable` is true",
            cause: "The peer serves `metrics.k8s.io`, so its pods' usage shows at home.",
            remedy: "",
        },
        Entry {
            reason: Reason::CapacityTooLarge,
            shown_in: "`NodesReady` is false",
            cause: "A capacity that the ForeignCluster states is too large to count.",
            remedy: "For the resource in the message, state at most 1e24, in at most 30 digits.",
        },
        Entry {
            reason: Reason::CertificateDenied,
            shown_in: "`KubeletAPIReady` is false",
            cause: "The operator's CertificateSigningRequest was denied, or its signer failed.",
            remedy: "Remove the cause in the message, or set the chart's `kubeletApi.signerName` or \
                `kubeletApi.secretName`.",
        },
        Entry {
            reason: Reason::CertificateExpired,
            shown_in: "`KubeletAPIReady` is false",
            cause: "The certificate with which the operator serves logs and exec has expired.",
            remedy: "Renew it in the Secret that the chart's `kubeletApi.secretName` names. If it came from a signer, \
                check that signer.",
        },
        Entry {
            reason: Reason::CertificateInvalid,
            shown_in: "`KubeletAPIReady` is false",
            cause: "The certificate or key for serving logs and exec cannot be used.",
            remedy: "Put a PEM certificate and its key in the Secret that the chart's `kubeletApi.secretName` names. \
                If it came from a signer, check that signer.",
        },
        Entry {
            reason: Reason::CertificateIssued,
            shown_in: "`KubeletAPIReady` is true",
            cause: "The operator has a certificate with which to serve logs and exec.",
            remedy: "",
        },
        Entry {
            reason: Reason::CertificateMissing,
            shown_in: "`KubeletAPIReady` is false",
            cause: "The Secret that the chart's `kubeletApi.secretName` names does not exist, or lacks `tls.crt` or \
                `tls.key`.",
            remedy: "Create it in the operator's namespace with `kubectl create secret tls`.",
        },
        Entry {
            reason: Reason::CertificateNotSigned,
            shown_in: "`KubeletAPIReady` is false",
            cause: "The operator's CertificateSigningRequest has not been signed, or was deleted before it was.",
            remedy: "If it is not approved, run `kubectl certificate approve NAME`. If it is, set the chart's \
                `kubeletApi.signerName` or `kubeletApi.secretName`.",
        },
        Entry {
            reason: Reason::CertificateRequestFailed,
            shown_in: "`KubeletAPIReady` is false",
            cause: "The operator could not create or approve its CertificateSigningRequest at home.",
            remedy: "Remove the cause in the message, or supply a certificate through the chart's \
                `kubeletApi.secretName`.",
        },
        Entry {
            reason: Reason::CertificateUntrusted,
            shown_in: "`Connected` is false",
            cause: "The certificate of the peer's API server does not pass verification.",
            remedy: "Check the kubeconfig's `certificate-authority-data`, and set `tls-server-name` if the address is \
                not in the certificate.",
        },
        Entry {
            reason: Reason::CommandFailed,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig's `exec` command gave no credential.",
            remedy: "Check that the command is in the operator's image, and that it works there.",
        },
        Entry {
            reason: Reason::Connected,
            shown_in: "`Connected` is true",
            cause: "The peer's API server answers, and accepts the credential.",
            remedy: "",
        },
        Entry {
            reason: Reason::Connecting,
            shown_in: "`Connected` is false",
            cause: "The operator has not yet been able to read the kubeconfig's Secret at home.",
            remedy: "If this lasts, check home's API server, and that the operator may read Secrets in its own \
                namespace.",
        },
        Entry {
            reason: Reason::CredentialExpired,
            shown_in: "`Connected` is false",
            cause: "The peer rejects the credential, whose token or client certificate has expired.",
            remedy: "Put a new kubeconfig in the Secret, or run `spillway peer` again.",
        },
        Entry {
            reason: Reason::CredentialRejected,
            shown_in: "`Connected` is false",
            cause: "The peer does not accept the credential, which may have been revoked or rotated.",
            remedy: "Put a new kubeconfig in the Secret, or run `spillway peer` again. If its admin has ended the \
                loan, run `spillway unpeer` with `--force`.",
        },
        Entry {
            reason: Reason::InsufficientRights,
            shown_in: "`Connected`, `Schedulable` or `KindsReflected` is false",
            cause: "The credential lacks the rights on the peer that the message lists. In `KindsReflected`, the \
                operator may not watch that kind at home.",
            remedy: "Grant the rights, or have the peer's admin run `spillway invite ACCOUNT`, which restores them. \
                For `KindsReflected`, add the kind to the chart's `reflect`.",
        },
        Entry {
            reason: Reason::InvalidSetting,
            shown_in: "`Valid` is false on a ForeignCluster or NamespaceOffloading; `Ready` may be false on the latter",
            cause: "A setting names a peer, class or resource that does not exist, or has no effect. A mistaken entry \
                in `spec.limits` also keeps new pods from the peer.",
            remedy: "Correct or remove the field that the message names.",
        },
        Entry {
            reason: Reason::KindMissing,
            shown_in: "`KindsReflected` is false",
            cause: "A kind in `spec.reflect` cannot be copied, cannot be looked up, or is not served by both clusters \
                in a common version.",
            remedy: "Install its CRD on both clusters, or correct `spec.reflect`.",
        },
        Entry {
            reason: Reason::KindsReflected,
            shown_in: "`KindsReflected` is true",
            cause: "Every kind in `spec.reflect` is being copied, or there is none.",
            remedy: "",
        },
        Entry {
            reason: Reason::KubeconfigInvalid,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig cannot be parsed, is incomplete or damaged, or has a server that is not `https://`.",
            remedy: "Put the output of `kubectl config view --minify --flatten` in the Secret.",
        },
        Entry {
            reason: Reason::KubeconfigUnsafe,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig names a local file or an `auth-provider`, or would run a command or set a variable \
                that is not allowed.",
            remedy: "Use an embedded token or client certificate, as `spillway invite` makes. To allow a command, add \
                it to the image and to the chart's `allowedCommands`, and set its variables in `extraEnv`.",
        },
        Entry {
            reason: Reason::LoopbackAddress,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig's server is a loopback address, which in the operator's pod is that pod itself.",
            remedy: "Pass an address that pods can reach to `spillway peer --peer-server`. For kind, use `kind get \
                kubeconfig --internal`.",
        },
        Entry {
            reason: Reason::NoMetricsAPI,
            shown_in: "`MetricsAvailable` is false",
            cause: "The peer does not serve `metrics.k8s.io`, so `kubectl top` and autoscalers see no usage for its \
                pods.",
            remedy: "Install metrics-server on the peer.",
        },
        Entry {
            reason: Reason::NodeNameTaken,
            shown_in: "`NodesReady` is false",
            cause: "Home has another Node with the name of one of this peer's virtual nodes.",
            remedy: "Delete that Node, or give the ForeignCluster another name.",
        },
        Entry {
            reason: Reason::NodeRefused,
            shown_in: "`NodesReady` is false",
            cause: "Home's API server refused to write a virtual node.",
            remedy: "Correct what the message names, such as a label in `spec.node`, or exempt the node from the \
                admission policy that refuses it.",
        },
        Entry {
            reason: Reason::NoticeGiven,
            shown_in: "`Schedulable` is false; Event on a pod or a group's workload",
            cause: "The peer's admin will revoke the account by the time in the message. No new pod goes there, and \
                those that run there must leave.",
            remedy: "Save the pods' work before then, and fetch volumes that do not follow their pods with `spillway \
                volume copy`.",
        },
        Entry {
            reason: Reason::ObjectUnreadable,
            shown_in: "`Ready` is false on the ForeignCluster or NamespaceOffloading concerned; otherwise `Synced` is \
                false, or an Event on the object",
            cause: "The operator cannot parse the object that the message names, as may happen after a rollback.",
            remedy: "Correct the object, or upgrade Spillway if it was written for a newer version.",
        },
        Entry {
            reason: Reason::OperatorStopped,
            shown_in: "`Ready` is unknown",
            cause: "No replica of the operator runs, so the peer's state is not known.",
            remedy: "Start the operator's Deployment. `spillway doctor` checks the installation.",
        },
        Entry {
            reason: Reason::OperatorUninstalled,
            shown_in: "`Ready` is unknown",
            cause: "Spillway was uninstalled, and the ForeignCluster was kept.",
            remedy: "Install the chart again, which picks the peering up.",
        },
        Entry {
            reason: Reason::PeerChanged,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig leads to another cluster than the one that has this peer's pods.",
            remedy: "Correct the kubeconfig. If the old cluster is gone for good, set the annotation \
                `spillway.dev/accept-cluster` with the command in the message.",
        },
        Entry {
            reason: Reason::PeerIsHome,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig leads to the home cluster itself.",
            remedy: "Use a kubeconfig whose `current-context` is the peer's.",
        },
        Entry {
            reason: Reason::PeerTooLarge,
            shown_in: "`Connected` is false",
            cause: "Caching the peer's objects takes more than 192 MiB, so the operator does nothing there.",
            remedy: "Set `spec.capacity.fixed`, with which the operator need not watch the peer's other pods.",
        },
        Entry {
            reason: Reason::PeerUnavailable,
            shown_in: "Status of a pod; `status.peers` of a NamespaceOffloading; `Ready` is false on a ForeignCluster \
                that is being deleted",
            cause: "The operator cannot see the peer or clean up there. Pods that have started may still run there.",
            remedy: "Mend what `spillway status` reports. To move on without the peer, set the NamespaceOffloading's \
                `spec.outageToleranceSeconds`, or run `spillway unpeer NAME --force`.",
        },
        Entry {
            reason: Reason::PeerUnhealthy,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig's address answers, but not as a working API server does.",
            remedy: "Check the address, and the peer's control plane.",
        },
        Entry {
            reason: Reason::Ready,
            shown_in: "`Ready` is true; `status.peers` of a NamespaceOffloading",
            cause: "Pods can be offloaded to the peer.",
            remedy: "",
        },
        Entry {
            reason: Reason::Registered,
            shown_in: "`NodesReady` is true",
            cause: "All of the peer's virtual nodes exist at home.",
            remedy: "",
        },
        Entry {
            reason: Reason::Registering,
            shown_in: "`NodesReady` is false",
            cause: "The virtual nodes do not exist yet. They appear once the peer has been read.",
            remedy: "If this lasts, see the conditions `Connected` and `Synced`.",
        },
        Entry {
            reason: Reason::Schedulable,
            shown_in: "`Schedulable` is true",
            cause: "The credential has the rights that new pods need.",
            remedy: "",
        },
        Entry {
            reason: Reason::SecretKeyMissing,
            shown_in: "`Connected` is false",
            cause: "The kubeconfig's Secret lacks the expected key. The message lists those that it has.",
            remedy: "Add the key, or set `spec.kubeconfigSecretRef.key`.",
        },
        Entry {
            reason: Reason::SecretMissing,
            shown_in: "`Connected` is false; `status.failure` of a ClaimCopy",
            cause: "The Secret in `spec.kubeconfigSecretRef` is not in the operator's namespace. For a ClaimCopy, \
                `--pull-secret` names no image pull Secret of the claim's namespace.",
            remedy: "Create the Secret. For a kubeconfig, the message has the command.",
        },
        Entry {
            reason: Reason::Synced,
            shown_in: "`Synced` is true",
            cause: "Every watch works, and every object can be parsed.",
            remedy: "",
        },
        Entry {
            reason: Reason::TermsChanged,
            shown_in: "Event on the ForeignCluster",
            cause: "The peer's admin has changed the account's terms. The message names the new ones.",
            remedy: "Check that your workloads still fit them.",
        },
        Entry {
            reason: Reason::TermsKnown,
            shown_in: "`TermsKnown` is true",
            cause: "The credential is a scoped account's, whose terms the message lists.",
            remedy: "",
        },
        Entry {
            reason: Reason::Unreachable,
            shown_in: "`Connected`, `PodsReachable` or `NetworkReady` is false",
            cause: "In `Connected`, the peer's API server does not answer, or the peer has not dialled in. In the \
                other two, a test pod on the peer did not answer the operator.",
            remedy: "For the API server, check that the operator's pod can reach its address, or read the dialler's \
                log on the peer. For pods, route the pod ranges or use `spillway peer --network tunnel`, whose nodes \
                and gateways need UDP port 51822, and then run `spillway doctor NAME`.",
        },
        Entry {
            reason: Reason::WatchFailing,
            shown_in: "`Synced` is false, and so is `Ready` if the watch spans all namespaces",
            cause: "A watch at home or on the peer keeps failing. The message names the resource and the error.",
            remedy: "Grant the right to list and watch that resource, remove an object that is too large, or check \
                that cluster's API server.",
        },
    ],
};
