//! Two real pods, one on each side, that try what a workload will need. Each result is a
//! container's readiness, so it comes home even where logs and exec do not work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{
    ContainerStatus, Namespace, Node, Pod, Service, ServicePort, ServiceSpec, Toleration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::DynamicObject;

use crate::api::offloading::OffloadingSpec;
use crate::api::{NamespaceOffloading, Strategy, condition, keys};
use crate::canary::plan::{container, restricted_pod};
use crate::cli::progress::{NO_WORD, Progress, TimedOut, until};
use crate::k8s::names::digest_bytes;
use crate::k8s::object::{Key, MetaExt, labelled, manifest, named, string_map};
use crate::k8s::{Cluster, Error, Failure, selector};
use crate::pods::plan::Phase;
use crate::pods::plan::platform::OPENSHIFT_NODE;

const GREETING: &str = "canary";
/// How long the probes get once both pods run.
const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Canary<'a> {
    pub api: &'a Cluster,
    pub peer: &'a str,
    /// Its virtual nodes behind which a real one has room.
    pub nodes: &'a [&'a str],
    /// An offloaded namespace to use in place of a new one.
    pub namespace: Option<&'a str>,
    pub image: &'a str,
    pub timeout: Duration,
}

pub struct Results {
    pub logs: Result<(), Error>,
    pub home_api: bool,
    pub peer_to_home: bool,
    pub home_to_peer: bool,
}

impl Canary<'_> {
    /// Removes what it made, also when interrupted.
    pub async fn run(&self, expects_network: bool) -> Result<Results> {
        let name = format!(
            "spillway-canary-{}",
            &digest_bytes(format!("{}{}", self.peer, jiff::Timestamp::now()).as_bytes())[..6]
        );
        let (key, mut made) = (Key::new(self.namespace.unwrap_or(&name), &name), Vec::new());
        let trial = async {
            let openshift = self.api.all::<Node>().labels(OPENSHIFT_NODE).list_metadata().await?;
            let assigns_users =
                [None, Some(self.peer)].map(|peer| openshift.iter().any(|node| node.label(keys::PEER) == peer));
            for object in self.objects(&key, assigns_users) {
                let objects = self.api.api_for(&object)?;
                let created = until(self.timeout, async || match objects.create(&object).await {
                    Err(error) if error.failure.to_string().contains("serviceaccount") => {
                        Ok(Progress::Waiting(error.to_string()))
                    }
                    other => Ok(Progress::Done(other?)),
                });
                made.push((
                    objects.clone(),
                    created.await.context("cannot make the canary; -n names an offloaded namespace to use")?,
                ));
            }
            self.observe(&key, expects_network).await
        };
        let results = tokio::select! {
            results = trial => results,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        for (objects, object) in made.iter().rev() {
            objects.delete(object.metadata.name(), object.metadata.uid(), "the check is done").await.ok();
        }
        results
    }

    /// OpenShift, at home or on the peer, assigns each pod a user and refuses any other.
    fn objects(&self, Key { namespace, name }: &Key, [home_assigns, peer_assigns]: [bool; 2]) -> Vec<DynamicObject> {
        let mut objects = Vec::new();
        if self.namespace.is_none() {
            let peer_selector = Some(LabelSelector {
                match_labels: Some(string_map([(keys::PEER, self.peer)])),
                match_expressions: None,
            });
            let spec = OffloadingSpec { strategy: Strategy::Manual, peer_selector, ..OffloadingSpec::default() };
            objects.push(manifest(&Namespace { metadata: named(namespace), ..Namespace::default() }));
            objects.push(manifest(&NamespaceOffloading::new(keys::OFFLOADING_NAME, spec)).within(namespace));
        }
        for (side, other) in [("home", "peer"), ("peer", "home")] {
            let own = format!("{name}-{side}");
            let metadata = labelled(&own, string_map([("canary", &own)]));
            let ports = Some(vec![ServicePort { port: 8080, ..ServicePort::default() }]);
            let spec = ServiceSpec {
                selector: metadata.labels.clone(),
                publish_not_ready_addresses: Some(true),
                ports,
                ..ServiceSpec::default()
            };
            objects.push(
                manifest(&Service { metadata: metadata.clone(), spec: Some(spec), status: None }).within(namespace),
            );
            let (serve, fetch) = (
                format!("echo {GREETING}; httpd -p 8080 -h /etc"),
                format!("timeout 2 wget -qO- http://{name}-{other}:8080/hosts"),
            );
            let user = (!(home_assigns || (side == "peer" && peer_assigns))).then_some(65532);
            let mut pod = restricted_pod(metadata, vec![container("network", self.image, &serve, &fetch)], user);
            // An admin's pod would otherwise get the constraint anyuid, which assigns no user.
            pod.metadata.annotate("openshift.io/required-scc", "restricted-v2");
            pod.metadata.annotate(keys::OWN_PLACEMENT, "true");
            let (spec, mut on_side) =
                (pod.spec.get_or_insert_default(), selector::requiring(keys::PEER, "DoesNotExist", None));
            if side == "peer" {
                // Any answer will do: busybox cannot speak TLS well enough to ask more.
                let ask = r#"timeout 2 wget -qO- "http://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT" 2>&1 | grep -q HTTP/"#;
                spec.containers.push(container("api", self.image, "true", ask));
                let [key, operator] = [keys::VIRTUAL_NODE, "Exists"].map(|text| Some(text.to_owned()));
                spec.tolerations = Some(vec![Toleration { key, operator, ..Toleration::default() }]);
                let term = |node: &&str| k8s_openapi::api::core::v1::NodeSelectorTerm {
                    match_fields: Some(vec![selector::requirement("metadata.name", "In", Some(node))]),
                    match_expressions: None,
                };
                on_side.node_selector_terms = self.nodes.iter().map(term).collect();
            }
            spec.affinity = Some(selector::affinity(on_side));
            objects.push(manifest(&pod).within(namespace));
        }
        objects
    }

    async fn observe(&self, Key { namespace, name }: &Key, expects_network: bool) -> Result<Results> {
        let (pods, mut running_since) = (self.api.namespaced::<Pod>(namespace), None);
        let observed = until(self.timeout, async || {
            let (home, foreign) = (
                pods.get(&format!("{name}-home")).await?.unwrap_or_default(),
                pods.get(&format!("{name}-peer")).await?.unwrap_or_default(),
            );
            if let Some(stuck) = [&foreign, &home].into_iter().find(|pod| Phase::of(pod) != Phase::Running) {
                return Ok(Progress::Waiting(format!(
                    "The canary {} does not run. {}",
                    stuck.metadata.name(),
                    self.blocker(namespace, stuck).await?
                )));
            }
            let is_ready = |pod, container: &str| statuses(pod).any(|status| status.name == container && status.ready);
            let [home_api, peer_to_home, home_to_peer] =
                [is_ready(&foreign, "api"), is_ready(&foreign, "network"), is_ready(&home, "network")];
            let logs =
                self.api.text(&format!("{}?container=network", pods.path(foreign.metadata.name(), "log")?)).await;
            let logs = logs
                .and_then(|logs| logs.contains(GREETING).then_some(()).ok_or(Failure::Malformed("log".into()).into()));
            let is_complete = logs.is_ok() && home_api && (!expects_network || (peer_to_home && home_to_peer));
            Ok(if is_complete || running_since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT {
                Progress::Done(Results { logs, home_api, peer_to_home, home_to_peer })
            } else {
                Progress::Waiting("The canaries are trying logs and the network.".to_owned())
            })
        });
        observed.await.map_err(|error| if error.is::<TimedOut>() { anyhow::anyhow!("{error}") } else { error })
    }

    async fn blocker(&self, namespace: &str, pod: &Pod) -> Result<String> {
        let offloading = self.api.namespaced::<NamespaceOffloading>(namespace).get(keys::OFFLOADING_NAME).await?;
        let conditions = offloading.and_then(|offloading| offloading.status).unwrap_or_default().conditions;
        let waiting = statuses(pod).next().and_then(|status| status.state.clone()?.waiting).unwrap_or_default();
        let said = [
            pod.status.as_ref().and_then(|status| status.message.clone()),
            crate::pods::plan::condition(pod, "PodScheduled").and_then(|scheduled| scheduled.message.clone()),
            waiting.message,
            waiting.reason,
            condition::find(&conditions, condition::READY)
                .filter(|ready| ready.status != "True")
                .map(|ready| ready.message.clone()),
        ];
        Ok(said.into_iter().flatten().find(|words| !words.is_empty()).unwrap_or_else(|| NO_WORD.to_owned()))
    }
}

fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| &status.container_statuses).flatten()
}
