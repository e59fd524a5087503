//! Reads what the installed operator's Deployment says about running Spillway's image at home.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;

use crate::k8s::Cluster;

/// Other pods that run Spillway's image take these settings from the operator's pod.
#[derive(Clone, Default)]
pub struct Installed {
    pub image: Option<String>,
    /// The names of pull secrets in the operator's namespace.
    pub pull_secrets: Vec<String>,
    /// The class is empty if the operator has none.
    pub priority_class: String,
}

impl Installed {
    /// Every field is empty if there is no such Deployment.
    pub async fn read(home: &Cluster, operator_namespace: &str) -> Result<Self> {
        let deployment = home.namespaced::<Deployment>(operator_namespace).get("spillway").await?;
        let pod = deployment.and_then(|deployment| deployment.spec.template.spec).unwrap_or_default();
        Ok(Self {
            image: pod.containers.into_iter().next().and_then(|container| container.image),
            pull_secrets: pod.image_pull_secrets.into_iter().flatten().map(|secret| secret.name).collect(),
            priority_class: pod.priority_class_name.unwrap_or_default(),
        })
    }
}
