//! The two helper pods of a copy. The one on a peer is offloaded like any other, so no credential for that is needed.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::{MOUNT, one_line};
use crate::api::keys;
use crate::cli::progress::{Progress, until};
use crate::k8s::Api;
use crate::k8s::names::{cut, digest_bytes};
use crate::k8s::object::MetaExt;
use crate::model::pod::Phase;

/// The helpers' image, and the Secrets of their namespace that pull it.
pub struct Image {
    pub name: String,
    /// The user has named these, so they may go to a peer.
    pub pull_secrets: Vec<String>,
    pub home_pull_secrets: Vec<String>,
}

pub struct Helper<'a> {
    pub name: String,
    claim: &'a str,
    /// `None` for home.
    peer: Option<&'a str>,
    is_source: bool,
}

impl<'a> Helper<'a> {
    /// Its name follows from the new claim's, so that a later run finds what an earlier one has left.
    pub fn new(new_claim: &str, claim: &'a str, peer: Option<&'a str>) -> Self {
        let is_source = claim != new_claim;
        let (stem, digest) = (cut(new_claim, 30).replace('.', "-"), digest_bytes(new_claim.as_bytes()));
        let name = format!("spillway-copy-{stem}-{}-{}", &digest[..6], if is_source { "from" } else { "to" });
        Self { name, claim, peer, is_source }
    }

    /// It is root, with the capabilities that keeping owners takes, which the baseline level of Pod Security allows.
    fn pod(&self, image: &Image) -> Result<Pod> {
        let added: &[_] =
            if self.is_source { &["DAC_OVERRIDE"] } else { &["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"] };
        let security = json!({
            "runAsUser": 0, "runAsGroup": 0, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": added}, "seccompProfile": {"type": "RuntimeDefault"},
        });
        let container = json!({
            "name": "copy", "image": image.name, "args": ["volume", "helper", "wait"], "securityContext": security,
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "2", "memory": "256Mi"}},
            "volumeMounts": [{"name": "data", "mountPath": MOUNT, "readOnly": self.is_source}],
        });
        let mut spec = json!({
            "containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false, "enableServiceLinks": false,
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": self.claim, "readOnly": self.is_source}}],
        });
        let only_at_home = image.home_pull_secrets.iter().filter(|_| self.peer.is_none());
        let pull_secrets: BTreeSet<_> = image.pull_secrets.iter().chain(only_at_home).collect();
        spec["imagePullSecrets"] = pull_secrets.iter().map(|name| json!({"name": name})).collect();
        if let Some(peer) = self.peer {
            spec["nodeSelector"] = json!({keys::PEER: peer});
            spec["tolerations"] = json!([{"key": keys::VIRTUAL_NODE, "operator": "Exists"}]);
        }
        if self.is_source {
            // A peer is suspended before it is emptied, which is when its data must be fetched.
            let suspended = json!({"key": keys::SUSPENDED, "operator": "Exists"});
            if let Some(tolerations) = spec["tolerations"].as_array_mut() {
                tolerations.push(suspended);
            }
        }
        let metadata = json!({"name": self.name, "labels": {keys::COPY_HELPER: "true"}, "annotations": {keys::OWN_PLACEMENT: "true"}});
        Ok(serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string())?)
    }

    pub async fn remove(&self, api: &Api<Pod>, timeout: Duration) -> Result<()> {
        until(timeout, async || {
            let Some(old) = api.metadata(&self.name).await?.filter(|old| old.label(keys::COPY_HELPER).is_some()) else {
                return Ok(Progress::Done(()));
            };
            if !old.is_deleting() {
                api.delete(&self.name, old.uid(), "the copy no longer needs it").await?;
            }
            Ok(Progress::Waiting(format!("The pod {} is ending.", self.name)))
        })
        .await
    }

    pub async fn start(&self, api: &Api<Pod>, image: &Image, timeout: Duration) -> Result<()> {
        self.remove(api, timeout).await?;
        api.create(&self.pod(image)?).await.context("cannot make a helper pod, which must run as root")?;
        until(timeout, async || {
            let pod = api.get(&self.name).await?.with_context(|| format!("the pod {} was deleted", self.name))?;
            let status = pod.status.clone().unwrap_or_default();
            let waiting =
                status.container_statuses.into_iter().flatten().find_map(|own| own.state?.waiting).unwrap_or_default();
            let unscheduled =
                crate::model::pod::condition(&pod, "PodScheduled").and_then(|scheduled| scheduled.message.clone());
            let cannot_pull = matches!(waiting.reason.as_deref(), Some("ErrImagePull" | "ImagePullBackOff"));
            let words = [status.message, unscheduled, waiting.message, waiting.reason].into_iter().flatten().next();
            let why = one_line(&words.unwrap_or_default());
            match Phase::of(&pod) {
                Phase::Running => Ok(Progress::Done(())),
                Phase::Pending if cannot_pull => Ok(Progress::Waiting(format!(
                    "The pod {} cannot pull its image. If the registry is private, pass --pull-secret. {why}",
                    self.name
                ))),
                Phase::Pending => Ok(Progress::Waiting(format!("The pod {} is starting. {why}", self.name))),
                _ => bail!("the pod {} has ended. {why}", self.name),
            }
        })
        .await
    }
}
