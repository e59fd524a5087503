//! The kinds of object that we read or write.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

impl Kind {
    const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural }
    }

    /// The path of the collection. `namespace` must already be safe in a URL.
    pub fn path(&self, namespace: Option<&str>) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        match namespace {
            Some(namespace) => format!("/{root}/{}/namespaces/{namespace}/{}", self.api_version, self.plural),
            None => format!("/{root}/{}/{}", self.api_version, self.plural),
        }
    }
}

/// The kinds that commands make from whole objects.
pub fn named(name: &str) -> Option<Kind> {
    let known = [
        NAMESPACES,
        SERVICE_ACCOUNTS,
        SECRETS,
        QUOTAS,
        ROLES,
        ROLE_BINDINGS,
        CLUSTER_ROLES,
        CLUSTER_ROLE_BINDINGS,
        ADMISSION_POLICIES,
        ADMISSION_BINDINGS,
        SERVICES,
        PODS,
        STATEFUL_SETS,
        DAEMON_SETS,
        FOREIGN_CLUSTERS,
        OFFLOADINGS,
    ];
    known.into_iter().find(|kind| kind.name == name)
}

pub const CLAIMS: Kind = Kind::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const CONFIG_MAPS: Kind = Kind::new("v1", "ConfigMap", "configmaps");
pub const EVENTS: Kind = Kind::new("v1", "Event", "events");
pub const NAMESPACES: Kind = Kind::new("v1", "Namespace", "namespaces");
pub const NODES: Kind = Kind::new("v1", "Node", "nodes");
pub const PODS: Kind = Kind::new("v1", "Pod", "pods");
pub const QUOTAS: Kind = Kind::new("v1", "ResourceQuota", "resourcequotas");
pub const SECRETS: Kind = Kind::new("v1", "Secret", "secrets");
pub const SERVICES: Kind = Kind::new("v1", "Service", "services");
pub const SERVICE_ACCOUNTS: Kind = Kind::new("v1", "ServiceAccount", "serviceaccounts");
pub const VOLUMES: Kind = Kind::new("v1", "PersistentVolume", "persistentvolumes");
pub const DAEMON_SETS: Kind = Kind::new("apps/v1", "DaemonSet", "daemonsets");
pub const DEPLOYMENTS: Kind = Kind::new("apps/v1", "Deployment", "deployments");
pub const REPLICA_SETS: Kind = Kind::new("apps/v1", "ReplicaSet", "replicasets");
pub const STATEFUL_SETS: Kind = Kind::new("apps/v1", "StatefulSet", "statefulsets");
pub const CRON_JOBS: Kind = Kind::new("batch/v1", "CronJob", "cronjobs");
pub const JOBS: Kind = Kind::new("batch/v1", "Job", "jobs");
pub const SLICES: Kind = Kind::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
pub const INGRESSES: Kind = Kind::new("networking.k8s.io/v1", "Ingress", "ingresses");
pub const POLICIES: Kind = Kind::new("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
pub const STORAGE_CLASSES: Kind = Kind::new("storage.k8s.io/v1", "StorageClass", "storageclasses");
pub const LEASES: Kind = Kind::new("coordination.k8s.io/v1", "Lease", "leases");
pub const POD_METRICS: Kind = Kind::new("metrics.k8s.io/v1beta1", "PodMetrics", "pods");
pub const SIGNING_REQUESTS: Kind =
    Kind::new("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests");
pub const TOKEN_REVIEWS: Kind = Kind::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
pub const SELF_REVIEWS: Kind = Kind::new("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews");
pub const ACCESS_REVIEWS: Kind = Kind::new("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");
pub const SELF_ACCESS_REVIEWS: Kind =
    Kind::new("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");
pub const ROLES: Kind = Kind::new("rbac.authorization.k8s.io/v1", "Role", "roles");
pub const ROLE_BINDINGS: Kind = Kind::new("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings");
pub const CLUSTER_ROLES: Kind = Kind::new("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles");
pub const CLUSTER_ROLE_BINDINGS: Kind =
    Kind::new("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings");
pub const WEBHOOKS: Kind =
    Kind::new("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations");
pub const ADMISSION_POLICIES: Kind =
    Kind::new("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
pub const ADMISSION_BINDINGS: Kind = Kind::new(
    "admissionregistration.k8s.io/v1",
    "ValidatingAdmissionPolicyBinding",
    "validatingadmissionpolicybindings",
);
pub const FOREIGN_CLUSTERS: Kind = Kind::new("spillway.dev/v1alpha1", "ForeignCluster", "foreignclusters");
pub const OFFLOADINGS: Kind = Kind::new("spillway.dev/v1alpha1", "NamespaceOffloading", "namespaceoffloadings");
