//! Tests once whether home reaches a peer's pods, and whether the peer enforces NetworkPolicies. It starts a server pod
//! on the peer, which the operator calls, and then a client beside it.
//!
//! The *terms* are what the peer's admin has granted to our scoped account. If they *reserve* namespaces, the account
//! can make none, so the tests borrow a foreign namespace.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::Context;
use super::plan::{DEFAULT_IMAGE, LABEL, PORT, Run, Traffic, not_tested, tunnel_advice};
use crate::api::ForeignCluster;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::cluster::{Home, Peer};
use crate::k8s::names::digest_bytes;
use crate::k8s::object::{MetaExt, labelled};
use crate::k8s::{Api, Cluster, Error};
use crate::model::pod::{addresses, condition, holds};

/// This is long enough for a node to pull busybox.
const START_TIMEOUT: Duration = Duration::from_mins(1);
/// How long routes and policies get to take effect.
const SETTLING: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_LIMIT: u64 = 4096;
/// The log gives this reason for each deletion.
const WHY_DELETED: &str = "its test is over";

/// The value of `LABEL` for this peering.
fn label(peer: &Peer) -> String {
    digest_bytes(peer.uid.as_bytes())
}

/// The namespace that the tests make for themselves, where the account may.
fn own_namespace(peer: &Peer) -> String {
    format!("spillway-canary-{}", label(peer))
}

/// The namespaces that the tests may use, if the peer's admin named all in advance.
fn reserved_namespaces(home: &Home, peer: &Peer) -> Option<Vec<String>> {
    if peer.terms()?.reserved.is_empty() {
        return None;
    }
    Some(home.foreign_namespaces(&peer.name, &|_| true))
}

/// Deletes what any run for this peering has made.
pub async fn remove_leftovers(home: &Home, peer: &Peer, api: &Cluster) -> Result<(), Error> {
    let Some(namespaces) = reserved_namespaces(home, peer) else {
        api.all::<Namespace>().delete_if(&own_namespace(peer), WHY_DELETED, |own| !own.is_deleting()).await?;
        return Ok(());
    };
    let selector = format!("{LABEL}={}", label(peer));
    for namespace in namespaces {
        let pods = api.namespaced::<Pod>(&namespace).labels(&selector);
        for pod in pods.list_metadata().await? {
            pods.delete(pod.name(), pod.uid(), WHY_DELETED).await?;
        }
        let policies = api.namespaced::<NetworkPolicy>(&namespace).labels(&selector);
        for policy in policies.list_metadata().await? {
            policies.delete(policy.name(), policy.uid(), WHY_DELETED).await?;
        }
    }
    Ok(())
}

/// Repeats `attempt` until it succeeds or the time is up, and gives its last result.
async fn retry_for<T, F: Future<Output = Result<T, String>>>(
    limit: Duration,
    attempt: impl Fn() -> F,
) -> Result<T, String> {
    let deadline = Instant::now() + limit;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(POLL).await,
            outcome => return outcome,
        }
    }
}

/// A run of the tests whose server pod is Ready.
pub(super) struct Trial<'a> {
    cx: &'a Context,
    run: Run,
    pods: Api<Pod>,
    policies: Api<NetworkPolicy>,
    /// The server pod's address, as the peer knows it.
    server: IpAddr,
}

impl<'a> Trial<'a> {
    /// Starts the server. The error says what kept it from running.
    pub async fn start(cx: &'a Context, resource: &ForeignCluster) -> Result<Self, String> {
        let Context { home, peer, peer_api, peer_nodes, .. } = cx;
        let image = resource.spec.canary_image.as_deref().unwrap_or(DEFAULT_IMAGE);
        let name = format!("spillway-canary-{}", digest_bytes(jiff::Timestamp::now().to_string().as_bytes()));
        let run = Run::new(name, label(peer), image, &peer.config().nodes, &peer_nodes.nodes.values())
            .ok_or("the peer has no ready node that takes a pod without tolerations of its own")?;
        remove_leftovers(home, peer, peer_api).await.map_err(|error| error.to_string())?;
        let namespace = match reserved_namespaces(home, peer) {
            Some(reserved) => reserved.into_iter().next().ok_or("no reserved namespace is in use")?,
            None => make_namespace(peer, peer_api).await?,
        };
        let pods = peer_api.namespaced(&namespace);
        let policies = peer_api.namespaced(&namespace);
        create(&policies, &run.policy(Traffic::Allowed)).await?;
        let server = start_pod(&pods, &run.server()).await?;
        let server = addresses(&server).into_iter().next().ok_or("the server pod has no address")?;
        Ok(Self { cx, run, pods, policies, server })
    }

    /// Tests whether the operator reaches the server pod.
    pub async fn test_path(&self, resource: &ForeignCluster) -> ConditionStatus {
        let Context { home, peer, .. } = self.cx;
        let seen_from_home = peer.addressing().address_to_test(&self.server.to_string());
        let Some(address) = seen_from_home.filter(|address| !home.has_address(*address)) else {
            let fix = "State the peer's pod ranges in spec.network.foreignPodRanges.";
            return Err(not_tested(
                &peer.name,
                format!("a pod there got {}, outside the peer's pod ranges. {fix}", self.server),
            ));
        };
        let name = self.run.server_name();
        if retry_for(SETTLING, || call(SocketAddr::new(address, PORT), &name)).await.is_ok() {
            return Ok(Cause::new(Reason::Reachable, "A pod on the peer answered the operator."));
        }
        // `allow_loopback` is set only when the operator runs outside a cluster. From there it may have no route to any
        // pod, so the lack of an answer proves nothing.
        if home.settings.credential_rules.allow_loopback {
            return Err(not_tested(
                &peer.name,
                "the operator runs outside the cluster, and reaches no pod of the peer",
            ));
        }
        let again = format!("spillway doctor {}", peer.name);
        let fix = match resource.spec.network.mode {
            NetworkMode::Tunnel => {
                format!("Let UDP port 51822 pass between the nodes and the gateways, and run: {again}")
            }
            _ => format!("Once the pod ranges are routed, `{again}` tests again. {}", tunnel_advice(resource)),
        };
        Err(Cause::new(Reason::Unreachable, format!("A pod on the peer did not answer the operator. {fix}")))
    }

    /// Tests whether the peer enforces NetworkPolicies.
    pub async fn test_policies(&self) -> ConditionStatus {
        let peer = &self.cx.peer.name;
        if self.policy_stops_the_client().await.map_err(|why| not_tested(peer, why))? {
            return Ok(Cause::new(
                Reason::Enforced,
                "A NetworkPolicy stopped one pod on the peer from calling another.",
            ));
        }
        let fix = format!("Once its CNI enforces policies, `spillway doctor {peer}` tests again.");
        Err(Cause::new(Reason::NotEnforced, format!("On the peer, a pod answered despite a NetworkPolicy. {fix}")))
    }

    async fn set_policy(&self, traffic: Traffic) -> Result<(), String> {
        self.policies.replace(None, &self.run.policy(traffic)).await.map_err(|error| error.to_string())?;
        Ok(())
    }

    /// The client pod's readiness probe calls the server, so the client is Ready only while its calls get through.
    async fn policy_stops_the_client(&self) -> Result<bool, String> {
        let client = self.run.client(SocketAddr::new(self.server, PORT));
        let name = client.metadata.name();
        start_pod(&self.pods, &client).await?;
        self.set_policy(Traffic::Denied).await?;
        if retry_for(SETTLING, || has_readiness(&self.pods, name, false)).await.is_err() {
            // The policy is shown to have no effect only if the client is known to be Ready still.
            has_readiness(&self.pods, name, true).await?;
            return Ok(false);
        }
        // The client may have failed for another reason. The policy is proven only if lifting it lets the client
        // through.
        self.set_policy(Traffic::Allowed).await?;
        retry_for(SETTLING, || has_readiness(&self.pods, name, true)).await?;
        Ok(true)
    }
}

async fn make_namespace(peer: &Peer, api: &Cluster) -> Result<String, String> {
    let name = own_namespace(peer);
    let terms = peer.terms();
    let labels = terms.as_ref().map(crate::account::Terms::namespace_labels).unwrap_or_default();
    let namespace = Namespace { metadata: labelled(&name, labels), ..Namespace::default() };
    // The namespace of the last run may still be terminating.
    retry_for(START_TIMEOUT, || async { api.all().create(&namespace).await.map_err(|error| error.to_string()) })
        .await?;
    if let Some(terms) = terms {
        // This RoleBinding gives our scoped account its rights in the new namespace.
        create(&api.namespaced(&name), &terms.workload_binding(&name)).await?;
    }
    Ok(name)
}

/// Retries, since a new namespace refuses pods until it has its service account, and refuses us until our RoleBinding
/// takes effect.
async fn create<K>(objects: &Api<K>, object: &K) -> Result<(), String>
where
    K: kube::Resource + serde::Serialize + serde::de::DeserializeOwned,
{
    let attempt = || async {
        match objects.create(object).await {
            Err(error) if !error.is_conflict() => Err(error.to_string()),
            _ => Ok(()),
        }
    };
    retry_for(SETTLING, attempt).await
}

async fn start_pod(pods: &Api<Pod>, pod: &Pod) -> Result<Pod, String> {
    create(pods, pod).await?;
    retry_for(START_TIMEOUT, || has_readiness(pods, pod.metadata.name(), true)).await
}

/// Gives the pod if its readiness is as expected. Otherwise the error says what holds the pod up.
async fn has_readiness(pods: &Api<Pod>, name: &str, is_ready: bool) -> Result<Pod, String> {
    let pod = pods.get(name).await.map_err(|error| error.to_string())?.ok_or("a test pod was deleted")?;
    if holds(&pod, "Ready") == is_ready {
        return Ok(pod);
    }
    Err(why_not_ready(&pod))
}

fn why_not_ready(pod: &Pod) -> String {
    let mut containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    let waiting = containers.find_map(|status| status.state.as_ref()?.waiting.as_ref()?.reason.clone());
    match waiting.or_else(|| condition(pod, "PodScheduled")?.message.clone()) {
        Some(why) if why.contains("Image") => {
            format!("a test pod has {why}. Set spec.canaryImage to a busybox that the peer can pull")
        }
        Some(why) => format!("a test pod did not start: {why}"),
        None => "a test pod did not become Ready".to_owned(),
    }
}

/// Fetches the server pod's hosts file, which must contain `name`: at home, the address could be another pod's.
async fn call(address: SocketAddr, name: &str) -> Result<(), String> {
    let mut answer = Vec::new();
    let exchange = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(b"GET /hosts HTTP/1.0\r\n\r\n").await?;
        stream.take(ANSWER_LIMIT).read_to_end(&mut answer).await
    };
    timeout(CALL_TIMEOUT, exchange).await.ok();
    if String::from_utf8_lossy(&answer).contains(name) { Ok(()) } else { Err("no answer".to_owned()) }
}
