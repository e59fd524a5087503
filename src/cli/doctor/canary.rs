//! Two real pods, one on each side, that try what a workload will need. Each result is a
//! container's readiness, so it comes home even where logs and exec do not work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::api::keys;
use crate::cli::progress::{NO_WORD, Progress, TimedOut, until};
use crate::k8s::names::digest_bytes;
use crate::k8s::object::{Key, condition_of, items, name_of, text, uid_of};
use crate::k8s::{Cluster, Error, kind};

pub const DEFAULT_IMAGE: &str = "busybox:1";
const GREETING: &str = "canary";
/// How long the probes get once both pods run.
const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Canary<'a> {
    pub api: &'a Cluster,
    pub peer: &'a str,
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
    pub async fn fly(&self, expects_network: bool) -> Result<Results> {
        let name = format!(
            "spillway-canary-{}",
            &digest_bytes(format!("{}{}", self.peer, jiff::Timestamp::now()).as_bytes())[..6]
        );
        let (key, mut made) = (Key::new(self.namespace.unwrap_or(&name), &name), Vec::new());
        let flight = async {
            for object in self.objects(&key) {
                let objects = self.api.holding(&object)?;
                let created = until(self.timeout, async || match objects.create(&object).await {
                    Err(error) if error.to_string().contains("serviceaccount") => {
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
            results = flight => results,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        for (objects, object) in made.iter().rev() {
            objects.delete(name_of(object), uid_of(object), None).await.ok();
        }
        results
    }

    fn objects(&self, Key { namespace, name }: &Key) -> Vec<Value> {
        let mut objects = Vec::new();
        if self.namespace.is_none() {
            objects.push(json!({"kind": "Namespace", "metadata": {"name": namespace}}));
            let spec = json!({"strategy": "Manual", "peerSelector": {"matchLabels": {keys::PEER: self.peer}}});
            objects.push(json!({"apiVersion": kind::OFFLOADINGS.api_version, "kind": kind::OFFLOADINGS.name, "metadata": {"name": keys::OFFLOADING_NAME, "namespace": namespace}, "spec": spec}));
        }
        for (side, other) in [("home", "peer"), ("peer", "home")] {
            let metadata = json!({"name": format!("{name}-{side}"), "namespace": namespace, "labels": {"canary": format!("{name}-{side}")}});
            objects.push(json!({"kind": "Service", "metadata": metadata, "spec": {"selector": metadata["labels"], "publishNotReadyAddresses": true, "ports": [{"port": 8080}]}}));
            let serve = format!("echo {GREETING}; httpd -p 8080 -h /etc");
            let mut containers = vec![self.container(
                "network",
                &serve,
                &format!("timeout 2 wget -qO- http://{name}-{other}:8080/hosts"),
            )];
            let mut spec = json!({"terminationGracePeriodSeconds": 1, "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}});
            let on_side = if side == "peer" {
                json!({"key": keys::PEER, "operator": "In", "values": [self.peer]})
            } else {
                json!({"key": keys::PEER, "operator": "DoesNotExist"})
            };
            spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"] =
                json!([{"matchExpressions": [on_side]}]);
            if side == "peer" {
                // Any answer will do: busybox cannot speak TLS well enough to ask more.
                containers.push(self.container("api", "true", r#"timeout 2 wget -qO- "http://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT" 2>&1 | grep -q HTTP/"#));
                spec["tolerations"] = json!([{"key": keys::VIRTUAL_NODE, "operator": "Exists"}]);
            }
            spec["containers"] = containers.into();
            let mut pod = json!({"kind": "Pod", "metadata": metadata, "spec": spec});
            pod["metadata"]["annotations"][keys::OWN_PLACEMENT] = "true".into();
            objects.push(pod);
        }
        objects
    }

    fn container(&self, name: &str, start: &str, probe: &str) -> Value {
        let resources = json!({"cpu": "100m", "memory": "32Mi"});
        json!({
            "name": name,
            "image": self.image,
            "command": ["sh", "-c", format!("{start}; trap exit TERM; sleep 600 & wait")],
            "readinessProbe": {"exec": {"command": ["sh", "-c", probe]}, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 600},
            "resources": {"requests": {"cpu": "1m", "memory": "8Mi"}, "limits": resources},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        })
    }

    async fn observe(&self, Key { namespace, name }: &Key, expects_network: bool) -> Result<Results> {
        let (pods, mut running_since) = (self.api.of(kind::PODS, namespace), None);
        let observed = until(self.timeout, async || {
            let (home, foreign) = (
                pods.get(&format!("{name}-home")).await?.unwrap_or_default(),
                pods.get(&format!("{name}-peer")).await?.unwrap_or_default(),
            );
            if let Some(stuck) = [&foreign, &home].into_iter().find(|pod| pod["status"]["phase"] != "Running") {
                return Ok(Progress::Waiting(format!(
                    "The canary {} does not run. {}",
                    name_of(stuck),
                    self.blocker(namespace, stuck).await?
                )));
            }
            let is_ready = |pod: &Value, container: &str| {
                items(&pod["status"]["containerStatuses"])
                    .iter()
                    .any(|status| status["name"] == container && status["ready"] == true)
            };
            let found = [is_ready(&foreign, "api"), is_ready(&foreign, "network"), is_ready(&home, "network")];
            let is_complete = found[0] && (!expects_network || (found[1] && found[2]));
            Ok(if is_complete || running_since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT {
                Progress::Done(found)
            } else {
                Progress::Waiting("The canaries are trying the network.".to_owned())
            })
        });
        let [home_api, peer_to_home, home_to_peer] =
            observed.await.map_err(|error| if error.is::<TimedOut>() { anyhow::anyhow!("{error}") } else { error })?;
        let logs =
            self.api.text(&format!("{}?container=network", pods.path(&format!("{name}-peer"), Some("log")))).await;
        Ok(Results {
            logs: logs.and_then(|logs| if logs.contains(GREETING) { Ok(()) } else { Err(Error::Malformed("log")) }),
            home_api,
            peer_to_home,
            home_to_peer,
        })
    }

    async fn blocker(&self, namespace: &str, pod: &Value) -> Result<String> {
        let offloading =
            self.api.of(kind::OFFLOADINGS, namespace).get(keys::OFFLOADING_NAME).await?.unwrap_or_default();
        let unready = |object, kind| {
            condition_of(object, kind)
                .filter(|condition| condition["status"] != "True")
                .map(|condition| &condition["message"])
        };
        let waiting = &pod["status"]["containerStatuses"][0]["state"]["waiting"];
        let said = [
            Some(&pod["status"]["message"]),
            unready(pod, "PodScheduled"),
            Some(&waiting["message"]),
            Some(&waiting["reason"]),
            unready(&offloading, "Ready"),
        ];
        Ok(said.into_iter().flatten().map(text).find(|words| !words.is_empty()).unwrap_or(NO_WORD).to_owned())
    }
}
