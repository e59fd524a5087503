//! What kind of pod a home pod is, what it refers to, and whether it can leave home at all.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::Value;

use super::Phase;
use super::compressed::CompressedPod;
use crate::api::ForeignClusterSpec;
use crate::api::condition::Cause;
use crate::k8s::object::{Projection, annotation, condition_of, items, name_of, text};
use crate::k8s::resources::Resources;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reference {
    Secret(Box<str>),
    ConfigMap(Box<str>),
    Claim(Box<str>),
}

#[derive(Clone, Debug)]
pub struct HomePod {
    pub object: CompressedPod,
    pub node: Box<str>,
    pub phase: Phase,
    pub ready: bool,
    pub requests: Resources,
    pub references: Box<[Reference]>,
    /// The kind and UID of its controller.
    pub controller: Option<(Box<str>, Box<str>)>,
    /// It ends by itself, so no ReplicaSet may start it again.
    pub runs_once: bool,
    obstacle: Option<Box<Cause>>,
    host_namespace: Option<&'static str>,
}

impl HomePod {
    pub fn uid(&self) -> &str {
        &self.object.meta.uid
    }

    pub fn is_deleting(&self) -> bool {
        self.object.meta.deleting
    }

    pub fn controller_kind(&self) -> Option<&str> {
        self.controller.as_ref().map(|(kind, _)| &**kind)
    }

    /// Its controller makes another at no cost, which a Job does not.
    pub fn is_replaceable(&self) -> bool {
        matches!(self.controller_kind(), Some("ReplicaSet" | "ReplicationController" | "StatefulSet"))
    }

    pub fn claims(&self) -> impl Iterator<Item = &str> {
        self.references
            .iter()
            .filter_map(|reference| if let Reference::Claim(name) = reference { Some(&**name) } else { None })
    }

    /// It has an identity or data, so two copies must never run at once.
    pub fn is_exclusive(&self) -> bool {
        self.controller_kind() == Some("StatefulSet") || self.claims().next().is_some()
    }

    /// Why the pod cannot run on any peer.
    pub fn lasting_obstacle(&self) -> Option<Cause> {
        self.obstacle.as_deref().cloned()
    }

    pub fn obstacle(&self, peer: &ForeignClusterSpec) -> Option<Cause> {
        self.lasting_obstacle().or_else(|| {
            let field = self.host_namespace.filter(|_| !peer.allow_host_namespaces)?;
            Some(unsupported(
                field,
                "would be that of a node of the peer. Remove it, or set spec.allowHostNamespaces on the ForeignCluster",
            ))
        })
    }

    /// Whether what it refers to has any business on the peer.
    pub fn needs_copies(&self, peer: &ForeignClusterSpec) -> bool {
        !self.phase.is_final()
            && self.obstacle.is_none()
            && (self.host_namespace.is_none() || peer.allow_host_namespaces)
    }
}

impl Projection for HomePod {
    fn project(pod: Value) -> Option<Self> {
        Pod::deserialize(&pod).ok()?;
        let spec = &pod["spec"];
        let controller = items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
        let may_end = |policy: &Value| policy.is_string() && policy != "Always";
        Some(Self {
            object: CompressedPod::of(&pod),
            node: text(&spec["nodeName"]).into(),
            phase: Phase::parse(text(&pod["status"]["phase"])),
            ready: condition_of(&pod, "Ready").is_some_and(|ready| ready["status"] == "True"),
            requests: Resources::requested_by(spec),
            references: references(&pod).into_iter().collect(),
            controller: controller.map(|owner| (text(&owner["kind"]).into(), text(&owner["uid"]).into())),
            runs_once: may_end(&spec["restartPolicy"])
                || items(&spec["containers"]).iter().any(|container| may_end(&container["restartPolicy"])),
            obstacle: obstacle(&pod, controller).map(Box::new),
            host_namespace: ["spec.hostNetwork", "spec.hostPID", "spec.hostIPC"]
                .into_iter()
                .find(|field| spec[&field["spec.".len()..]] == true),
        })
    }
}

fn unsupported(field: &str, why: &str) -> Cause {
    Cause::new("UnsupportedField", format!("This pod cannot run on a peer: {field} {why}."))
}

fn obstacle(pod: &Value, controller: Option<&Value>) -> Option<Cause> {
    if controller.is_some_and(|owner| owner["kind"] == "DaemonSet") {
        let fix = "Keep the DaemonSet off virtual nodes with a required node affinity: key type, operator NotIn, values [virtual-kubelet].";
        return Some(Cause::new(
            "DaemonSetPod",
            format!("DaemonSet pods serve a real node and are never offloaded. {fix}"),
        ));
    }
    if annotation(pod, "kubernetes.io/config.mirror").is_some() {
        return Some(unsupported("kubernetes.io/config.mirror", "marks it as one kubelet's static pod"));
    }
    if !items(&pod["spec"]["resourceClaims"]).is_empty() {
        return Some(unsupported(
            "spec.resourceClaims",
            "names devices of the home cluster. Ask for extended resources instead",
        ));
    }
    items(&pod["spec"]["volumes"]).iter().find_map(|volume| {
        let field = |kind: &str| format!("spec.volumes[{}].{kind}", text(&volume["name"]));
        if volume["hostPath"].is_object() {
            return Some(unsupported(
                &field("hostPath"),
                "names files of a home node. Use an emptyDir, a ConfigMap or a claim",
            ));
        }
        let sources = items(&volume["projected"]["sources"]);
        let kind = ["clusterTrustBundle", "podCertificate"]
            .into_iter()
            .find(|kind| sources.iter().any(|source| source[kind].is_object()))?;
        Some(unsupported(
            &field(&format!("projected.{kind}")),
            "would be filled from the peer's signers. Use a ConfigMap or a Secret",
        ))
    })
}

/// The claim that a volume mounts. Kubernetes names the claim of a generic ephemeral volume after the pod.
pub fn ephemeral_claim(pod: &str, volume: &str) -> String {
    format!("{pod}-{volume}")
}

fn references(pod: &Value) -> BTreeSet<Reference> {
    let (spec, mut found) = (&pod["spec"], BTreeSet::new());
    let mut add = |make: fn(Box<str>) -> Reference, name: &Value| {
        found.extend(name.as_str().filter(|name| !name.is_empty()).map(|name| make(name.into())))
    };
    items(&spec["imagePullSecrets"]).iter().for_each(|secret| add(Reference::Secret, &secret["name"]));
    for container in ["initContainers", "containers", "ephemeralContainers"].iter().flat_map(|list| items(&spec[list]))
    {
        for variable in items(&container["env"]) {
            add(Reference::Secret, &variable["valueFrom"]["secretKeyRef"]["name"]);
            add(Reference::ConfigMap, &variable["valueFrom"]["configMapKeyRef"]["name"]);
        }
        for source in items(&container["envFrom"]) {
            add(Reference::Secret, &source["secretRef"]["name"]);
            add(Reference::ConfigMap, &source["configMapRef"]["name"]);
        }
    }
    for volume in items(&spec["volumes"]) {
        add(Reference::ConfigMap, &volume["configMap"]["name"]);
        add(Reference::Claim, &volume["persistentVolumeClaim"]["claimName"]);
        if volume["ephemeral"].is_object() {
            add(Reference::Claim, &ephemeral_claim(name_of(pod), text(&volume["name"])).into());
        }
        // Every volume driver names its Secret in one of three ways.
        for source in volume.as_object().into_iter().flat_map(|volume| volume.values()) {
            for name in [&source["secretName"], &source["secretRef"]["name"], &source["nodePublishSecretRef"]["name"]] {
                add(Reference::Secret, name);
            }
        }
        for source in items(&volume["projected"]["sources"]) {
            add(Reference::Secret, &source["secret"]["name"]);
            add(Reference::ConfigMap, &source["configMap"]["name"]);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::home_pod;

    #[test]
    fn every_way_of_naming_a_secret_counts() {
        let pod = home_pod(
            "
            spec:
              imagePullSecrets: [{name: s1}]
              initContainers: [{envFrom: [{secretRef: {name: s2}}, {configMapRef: {name: c1}}]}]
              ephemeralContainers: [{env: [{valueFrom: {secretKeyRef: {name: s3}}}, {valueFrom: {configMapKeyRef: {name: c2}}}]}]
              volumes:
              - {secret: {secretName: s4}}
              - {projected: {sources: [{secret: {name: s5}}, {configMap: {name: c3}}]}}
              - {csi: {nodePublishSecretRef: {name: s6}}}
              - {cephfs: {secretRef: {name: s7}}}
              - {azureFile: {secretName: s8}}
              - {configMap: {name: c4}}
              - {name: scratch, ephemeral: {}}",
        );
        let secrets = (1..=8).map(|number| Reference::Secret(format!("s{number}").into()));
        let maps = (1..=4).map(|number| Reference::ConfigMap(format!("c{number}").into()));
        assert_eq!(references(&pod), secrets.chain(maps).chain([Reference::Claim("web-scratch".into())]).collect());
    }

    #[test]
    fn obstacles_name_the_field_and_keep_secrets_home() {
        let strict = ForeignClusterSpec::default();
        let lenient = ForeignClusterSpec { allow_host_namespaces: true, ..strict.clone() };
        for (patch, named, allowable) in [
            ("metadata: {ownerReferences: [{kind: DaemonSet, controller: true}]}", "DaemonSet", false),
            ("spec: {volumes: [{name: v, hostPath: {path: /}}]}", "spec.volumes[v].hostPath", false),
            ("spec: {volumes: [{name: v, projected: {sources: [{podCertificate: {}}]}}]}", "podCertificate", false),
            ("spec: {resourceClaims: [{name: gpu}]}", "spec.resourceClaims", false),
            ("spec: {hostPID: true}", "spec.hostPID", true),
        ] {
            let pod = HomePod::project(home_pod(patch)).unwrap();
            assert!(pod.obstacle(&strict).unwrap().message.contains(named) && !pod.needs_copies(&strict), "{patch}");
            assert_eq!(
                (pod.obstacle(&lenient).is_none(), pod.needs_copies(&lenient)),
                (allowable, allowable),
                "{patch}"
            );
        }
    }
}
