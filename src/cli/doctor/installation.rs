//! Checks that the operator runs, and that the API server calls its webhook.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Doctor;
use crate::api::keys;
use crate::canary::plan::{DEFAULT_IMAGE, container, restricted_pod};
use crate::k8s::object::{MetaExt, named, string_map};
use crate::k8s::raw::Projection;
use crate::model::pod::info::PodInfo;

const OWN_VERSION: &str = env!("CARGO_PKG_VERSION");

impl Doctor<'_> {
    /// Tells whether an operator may be running. An operator outside the cluster cannot be seen, and is assumed to run.
    pub(super) async fn check_operator(&mut self) -> Result<bool> {
        let namespace = &self.access.operator_namespace;
        let Some(deployment) = self.api.namespaced::<Deployment>(namespace).get("spillway").await? else {
            let message = format!(
                "There is no Deployment spillway in {namespace}. Unless it runs outside the cluster, install the chart or pass --operator-namespace."
            );
            self.warn("operator", message)?;
            return Ok(true);
        };
        let version = deployment.metadata.label("app.kubernetes.io/version").unwrap_or("unknown");
        if version != OWN_VERSION {
            self.warn(
                "operator version",
                format!("It is {version}, and this command {OWN_VERSION}. Upgrade the older one."),
            )?;
        }
        let is_running = deployment.status.as_ref().and_then(|status| status.available_replicas).unwrap_or(0) > 0;
        if is_running {
            self.pass("operator", format!("Version {version} is running."))?;
        } else {
            let commands = format!("kubectl -n {namespace} describe pods; kubectl -n {namespace} logs deploy/spillway");
            self.fail("operator", format!("No replica is ready. See: {commands}"))?;
        }
        Ok(is_running)
    }

    /// The webhook is called for real, by a dry run in a namespace that uses it.
    pub(super) async fn check_webhook(&mut self) -> Result<()> {
        if self.api.all::<MutatingWebhookConfiguration>().metadata("spillway-webhook").await?.is_none() {
            let effect = "Anywhere and Remote act as Overflow, and a group may start in part at home";
            return self.warn("webhook", format!("It is not installed, so {effect}. Set the chart's webhook.enabled."));
        }
        let namespaces = self.api.all::<Namespace>();
        // With this label, the webhook must put a scheduling gate on each new pod of the namespace.
        let metadata = ObjectMeta {
            generate_name: Some("spillway-canary-".to_owned()),
            labels: Some(string_map([(keys::PLACEMENT, "Remote")])),
            ..ObjectMeta::default()
        };
        let scratch = namespaces.create(&Namespace { metadata, ..Namespace::default() }).await?.metadata;
        // A pod needs this ServiceAccount, which the controller manager may or may not have made by now.
        let account = ServiceAccount { metadata: named("default"), ..ServiceAccount::default() };
        self.api.namespaced(scratch.name()).create(&account).await.ok();
        let pod = restricted_pod(named("canary"), vec![container("main", DEFAULT_IMAGE, "true", "true")], None);
        let tried = self.api.namespaced(scratch.name()).dry_run(&pod).await;
        namespaces.delete(scratch.name(), scratch.uid(), "the check is done").await?;
        match tried {
            Ok(pod) if PodInfo::read(&pod).is_ok_and(|pod| pod.is_gated()) => {
                self.pass("webhook", "The API server calls it.")
            }
            Ok(_) => {
                let fault = "The API server does not call it. Reinstall the chart, which restores its configuration.";
                self.fail("webhook", fault)
            }
            Err(error) => {
                let fix =
                    "Let the control plane reach the operator's webhook port (9443), or set the chart's hostNetwork.";
                self.fail("webhook", format!("{error}. {fix}"))
            }
        }
    }
}
