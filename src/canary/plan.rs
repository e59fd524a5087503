//! The pods and the NetworkPolicy that test a peer, and the advice that results give.
//!
//! One test shows whether home reaches a server pod on the peer. The other shows whether a policy stops a client pod
//! there from calling that server.

use std::net::SocketAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    Capabilities, Container, ExecAction, Pod, PodSecurityContext, PodSpec, Probe, ResourceRequirements, SeccompProfile,
    SecurityContext,
};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyIngressRule, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, keys};
use crate::k8s::names;
use crate::k8s::object::{MetaExt, labelled, string_map};
use crate::k8s::resources::Resources;
use crate::model::node::partition::{NodeSummary, VirtualNodeSpec};
use crate::pods::plan::platform::OPENSHIFT_NODE;

pub const DEFAULT_IMAGE: &str = "busybox:1";
pub const PORT: u16 = 8080;
/// Every object of a test has this label. Its value tells one peering's from another's.
pub const LABEL: &str = "spillway.dev/canary";
/// If nobody removes a test's pod, its kubelet ends it after this long.
const LIFE_SECONDS: i64 = 300;
const NON_ROOT_USER: i64 = 65532;

/// Says how the peering gets a tunnel. The kubeconfig context's name is the user's text and goes into a shell command,
/// so only a plain name is put in.
pub fn tunnel_advice(peer: &ForeignCluster) -> String {
    let name = peer.metadata.name();
    let is_plain =
        |text: &&str| text.chars().all(|character| character.is_ascii_alphanumeric() || "-_.:/@".contains(character));
    match peer.metadata.annotation(keys::PEER_CONTEXT).filter(is_plain) {
        Some(context) => format!("For a tunnel, run: spillway peer {name} --peer-context {context} --network tunnel"),
        None => format!(
            "For a tunnel, run `spillway peer {name}` again with --network tunnel. An invitation must offer one."
        ),
    }
}

/// The result of a test that could not be run.
pub fn not_tested(peer: &str, why: impl std::fmt::Display) -> Cause {
    let why = why.to_string();
    let fix = format!("It is tried again later, or now by: spillway doctor {peer}");
    Cause::new(Reason::NotTested, format!("The test could not be run: {}. {fix}", names::cut(&why, 500)))
}

/// Whether a run's NetworkPolicy lets connections reach its pods.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// Every connection is let in, even if another policy isolates the namespace.
    Allowed,
    Denied,
}

/// The objects of one run of the tests.
pub struct Run {
    /// No earlier run had this name, so an answer that has it comes from this run's server.
    name: String,
    /// The value of `LABEL`.
    label: String,
    image: String,
    /// The virtual node whose selector and tolerations the pods get.
    node: VirtualNodeSpec,
    /// OpenShift assigns each pod a user, and refuses any other.
    assigns_users: bool,
}

impl Run {
    /// Gives `None` if no real node would take the pods, since a test must not make an autoscaler add a node.
    pub fn new(
        name: String,
        label: String,
        image: &str,
        virtual_nodes: &[VirtualNodeSpec],
        real_nodes: &[Arc<NodeSummary>],
    ) -> Option<Self> {
        let takes = |node: &VirtualNodeSpec, real: &NodeSummary| {
            real.schedulable && node.includes(real) && real.lets_in(&node.tolerations, &Resources::default())
        };
        let node = virtual_nodes.iter().find(|node| real_nodes.iter().any(|real| takes(node, real)))?.clone();
        let assigns_users = real_nodes.iter().any(|real| real.labels.contains_key(OPENSHIFT_NODE));
        Some(Self { name, label, image: image.to_owned(), node, assigns_users })
    }

    pub fn server_name(&self) -> String {
        format!("{}-server", self.name)
    }

    /// The server pod serves /etc, whose file `hosts` has the pod's name.
    pub fn server(&self) -> Pod {
        let serve = format!("httpd -p {PORT} -h /etc");
        self.pod(&self.server_name(), container("main", &self.image, &serve, "true"))
    }

    /// The client pod is Ready for as long as the server answers it.
    pub fn client(&self, server: SocketAddr) -> Pod {
        let mut main = container("main", &self.image, "true", &format!("timeout 1 wget -qO- http://{server}/hosts"));
        main.readiness_probe.get_or_insert_default().failure_threshold = Some(3);
        self.pod(&format!("{}-client", self.name), main)
    }

    fn pod(&self, name: &str, main: Container) -> Pod {
        let user = if self.assigns_users { None } else { Some(NON_ROOT_USER) };
        let mut pod = restricted_pod(self.metadata(name), vec![main], user);
        let spec = pod.spec.get_or_insert_default();
        spec.restart_policy = Some("Never".to_owned());
        spec.active_deadline_seconds = Some(LIFE_SECONDS);
        spec.automount_service_account_token = Some(false);
        spec.node_selector = Some(self.node.selector.clone());
        spec.tolerations = Some(self.node.tolerations.clone());
        pod
    }

    /// The policy for `Allowed` overrides any other that isolates the namespace. The one for `Denied` has no rule in
    /// either direction, since kube-router lets an egress rule admit what the same policy's ingress does not.
    pub fn policy(&self, traffic: Traffic) -> NetworkPolicy {
        let is_open = matches!(traffic, Traffic::Allowed);
        let metadata = self.metadata(&self.name);
        let spec = NetworkPolicySpec {
            pod_selector: Some(LabelSelector { match_labels: metadata.labels.clone(), match_expressions: None }),
            policy_types: Some(vec!["Ingress".to_owned(), "Egress".to_owned()]),
            ingress: is_open.then(|| vec![NetworkPolicyIngressRule::default()]),
            egress: is_open.then(|| vec![NetworkPolicyEgressRule::default()]),
        };
        NetworkPolicy { metadata, spec: Some(spec) }
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        labelled(name, string_map([(LABEL, &self.label)]))
    }
}

/// A pod that the restricted Pod Security level admits.
pub fn restricted_pod(metadata: ObjectMeta, containers: Vec<Container>, run_as_user: Option<i64>) -> Pod {
    let context = PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user,
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
        ..PodSecurityContext::default()
    };
    let spec = PodSpec {
        containers,
        termination_grace_period_seconds: Some(1),
        security_context: Some(context),
        ..PodSpec::default()
    };
    Pod { metadata, spec: Some(spec), status: None }
}

/// A container that runs `start`, and is ready once `probe` succeeds.
pub fn container(name: &str, image: &str, start: &str, probe: &str) -> Container {
    let shell = |script: &str| Some(["sh", "-c", script].map(str::to_owned).into());
    let amounts = |cpu: &str, memory: &str| {
        Some([("cpu".to_owned(), Quantity(cpu.to_owned())), ("memory".to_owned(), Quantity(memory.to_owned()))].into())
    };
    let exec = Some(ExecAction { command: shell(probe) });
    let capabilities = Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None });
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        command: shell(&format!("{start}; trap exit TERM; sleep 600 & wait")),
        readiness_probe: Some(Probe {
            exec,
            period_seconds: Some(1),
            timeout_seconds: Some(3),
            failure_threshold: Some(600),
            ..Probe::default()
        }),
        resources: Some(ResourceRequirements {
            requests: amounts("1m", "8Mi"),
            limits: amounts("100m", "32Mi"),
            claims: None,
        }),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            capabilities,
            ..SecurityContext::default()
        }),
        ..Container::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{project, yaml};

    #[test]
    fn only_a_plain_context_is_put_into_the_command() {
        for (context, is_shown) in
            [("arn:aws:eks:eu-west-1:1:cluster/farm", true), ("a; reboot", false), ("$(id)", false)]
        {
            let peer = format!(
                "{{metadata: {{name: farm, annotations: {{spillway.dev/peer-context: '{context}'}}}}, spec: {{kubeconfigSecretRef: {{name: s}}}}}}"
            );
            assert_eq!(tunnel_advice(&project(&yaml(&peer))).contains(context), is_shown, "{context}");
        }
    }
}
