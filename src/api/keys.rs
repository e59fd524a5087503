//! Every label, annotation, taint, gate and reserved name that Spillway reads or writes.

pub(crate) const PREFIX: &str = "spillway.dev/";

// The owner of an object that we made on a peer.
pub const HOME: &str = "spillway.dev/home";
pub const PEER: &str = "spillway.dev/peer";
pub const NAMESPACE: &str = "spillway.dev/namespace";
pub const SOURCE_UID: &str = "spillway.dev/source-uid";

// Virtual nodes. `VIRTUAL_NODE` is both the taint and a label.
pub const VIRTUAL_NODE: &str = "spillway.dev/virtual-node";
pub const POOL: &str = "spillway.dev/pool";
pub const SUSPENDED: &str = "spillway.dev/suspended";
pub const REFUSING: &str = "spillway.dev/refusing";
pub(crate) const TUNNEL: &str = "spillway.dev/tunnel";
pub(crate) const LATENCY: &str = "spillway.dev/latency-ms";
/// The label by which other software knows a virtual node, with the value `VIRTUAL_KUBELET`.
pub(crate) const NODE_TYPE: &str = "type";
pub(crate) const VIRTUAL_KUBELET: &str = "virtual-kubelet";

// Set by users.
pub const REFLECT: &str = "spillway.dev/reflect";
pub const FOREIGN_TYPE: &str = "spillway.dev/foreign-type";
pub const KEEP_NODE_PORTS: &str = "spillway.dev/keep-node-ports";
pub const FOREIGN_ACCOUNT: &str = "spillway.dev/foreign-service-account";
pub const FORCE: &str = "spillway.dev/force-unpeer";
pub const ACCEPT_CLUSTER: &str = "spillway.dev/accept-cluster";
pub const ACCEPT_NAMESPACE: &str = "spillway.dev/accept-namespace";
pub const OWN_PLACEMENT: &str = "spillway.dev/own-placement";
pub const ENDPOINTS: &str = "spillway.dev/endpoints";
pub const PLACEMENT: &str = "spillway.dev/placement";
pub const GROUP: &str = "spillway.dev/group";
pub const GROUP_SIZE: &str = "spillway.dev/group-size";
pub const SAME_DATA: &str = "spillway.dev/same-data";
pub const CACHE: &str = "spillway.dev/cache";
pub const ALLOW_PEERS: &str = "spillway.dev/allow-peers";
pub const RETEST: &str = "spillway.dev/retest";

// Our own bookkeeping.
pub const FINALIZER: &str = "spillway.dev/drain";
/// A digest of an object as we wrote it.
pub(crate) const DIGEST: &str = "spillway.dev/digest";
/// Lists the labels, annotations, taints and resources that we set on an object that others write too.
pub(crate) const OWNED: &str = "spillway.dev/owned";
pub const HOME_ID: &str = "spillway.dev/home-id";
pub const HOME_NAME: &str = "spillway.dev/home-name";
pub const FOREIGN_POD: &str = "spillway.dev/foreign-pod";
/// On a volume, the UID of the claim that holds its data on the peer.
pub(crate) const FOREIGN_CLAIM: &str = "spillway.dev/foreign-claim-uid";
pub(crate) const SENT: &str = "spillway.dev/sent";
pub(crate) const RENEW_AT: &str = "spillway.dev/renew-at";
/// The pod's tolerations of an outage were Kubernetes' default, so their times are ours to set.
pub(crate) const DEFAULT_TOLERATIONS: &str = "spillway.dev/default-tolerations";
pub(crate) const OFFER: &str = "spillway.dev/offer";
pub(crate) const EXPLAIN: &str = "spillway.dev/explain";
/// On a virtual node, says that none of the real nodes that exist has room for a small pod.
pub(crate) const NO_REAL_ROOM: &str = "spillway.dev/no-real-room";
pub(crate) const PEER_CONTEXT: &str = "spillway.dev/peer-context";
pub(crate) const PULL_SECRETS: &str = "spillway.dev/pull-secrets";
pub(crate) const COPIED_KINDS: &str = "spillway.dev/copied-kinds";
/// Keeps a claim on the peer while its volume's reclaim policy is Retain.
pub(crate) const RETAIN_FINALIZER: &str = "spillway.dev/retain";
pub(crate) const DOWNWARD_PREFIX: &str = "downward.spillway.dev/";

// The claims and the helper pods of `spillway volume copy`.
pub const COPY_OF: &str = "spillway.dev/copy-of";
pub const COPY_UNFINISHED: &str = "spillway.dev/copy-unfinished";
pub(crate) const FOREIGN_NAME: &str = "spillway.dev/foreign-name";
pub(crate) const COPY_HELPER: &str = "spillway.dev/copy-helper";

// Scheduling gates.
pub const HOLD_GATE: &str = "spillway.dev/hold";
pub const OVERFLOW_GATE: &str = "spillway.dev/overflow";
pub const ANYWHERE_GATE: &str = "spillway.dev/anywhere";
pub const REMOTE_GATE: &str = "spillway.dev/remote";

// The scoped account on a peer.
pub const ACCOUNT: &str = "spillway.dev/account";
pub const TENANT: &str = "spillway.dev/tenant";
pub const RESERVED: &str = "spillway.dev/reserved";
pub(crate) const GRANT: &str = "spillway.dev/grant";
pub(crate) const TERMS: &str = "spillway.dev/terms";
pub(crate) const NOTICE: &str = "spillway.dev/notice-until";

// Objects of ours in every foreign namespace.
pub(crate) const HOME_API: &str = "spillway-home-api";
/// With this name, DNS leads home under a name that every API server's certificate covers.
pub(crate) const API_NAME: &str = "kubernetes";
pub(crate) const HOME_CA: &str = "spillway-home-ca";
pub(crate) const SERVICE_VARIABLES: &str = "spillway-services";
/// The ConfigMap that says which home namespace uses a reserved namespace.
pub(crate) const NAMESPACE_MARKER: &str = "spillway-claim";
pub(crate) const TOKEN_PREFIX: &str = "spillway-token-";

pub const PROVISIONER: &str = "spillway.dev/peer";
pub const OFFLOADING_NAME: &str = "offloading";

/// Reads a user's annotation. Anything else counts as no, so that a mistyped opt-out sends nothing.
pub(crate) fn is_yes(value: &str) -> bool {
    value.trim().eq_ignore_ascii_case("true")
}
