//! `spillway ungate`, which the chart runs before it is uninstalled. Afterwards, nobody would lift our gates
//! or say that the peers are no longer served.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::access::Access;
use super::output::{Tone, say};
use super::progress::{Progress, until};
use crate::k8s::Absence;
use crate::peering::unattended;
use crate::placement::plan::offer::Release;
use crate::placement::plan::pod_info::PodInfo;

/// The API servers go on calling a webhook for a moment after it is removed.
const QUIET: Duration = Duration::from_secs(2);

pub async fn run(access: &Access) -> Result<()> {
    let api = access.current().await?.api;
    api.all::<MutatingWebhookConfiguration>()
        .merge("spillway-webhook", None, json!({"webhooks": null}))
        .await
        .found()?;
    let mut last_found = Instant::now();
    until(access.timeout, async || {
        let unbound = api.all::<Pod>().fields("spec.nodeName=").list_as::<PodInfo>().await?;
        for pod in unbound.into_iter().filter(PodInfo::is_gated).map(Arc::new) {
            last_found = Instant::now();
            match api
                .namespaced::<Pod>(&pod.key.namespace)
                .merge(&pod.key.name, None, Release::plain(&pod).patch())
                .await
                .found()
            {
                Err(error) if !error.is_conflict() => say(Tone::Warning, &error.to_string()),
                _ => {}
            }
        }
        Ok(if last_found.elapsed() > QUIET {
            Progress::Done(())
        } else {
            Progress::Waiting("Lifting Spillway's scheduling gates.".to_owned())
        })
    })
    .await?;
    // This must not hold up an uninstall.
    if let Err(error) = unattended::mark_all(&api, &unattended::uninstalled()).await {
        say(Tone::Warning, &error.to_string());
    }
    say(Tone::Good, "No pod waits for Spillway, and its webhook is off until the chart is upgraded.");
    Ok(())
}
