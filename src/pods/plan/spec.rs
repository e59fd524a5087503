//! The foreign pod for a home pod. Every field passes unless a reason is given here.

use k8s_openapi::api::core::v1::{
    ConfigMapEnvSource, EnvFromSource, EnvVar, EphemeralContainer, HostAlias, Pod, PodSpec, VolumeMount,
};
use serde_json::{Value, json};

use super::downward::Downward;
use super::edits::Sent;
use super::volumes::{self, is_default_token, rename_root_ca};
use super::{non_empty, scheduling};
use crate::api::condition::Cause;
use crate::api::{ForeignClusterSpec, StringMap, keys};
use crate::k8s::names;
use crate::nodes::plan::partition::VirtualNodeSpec;
use crate::ownership::plan::{Filter, Owner, is_our_key};
use crate::tokens;

pub struct Destination<'a> {
    pub owner: &'a Owner,
    pub peer: &'a ForeignClusterSpec,
    pub node_spec: &'a VirtualNodeSpec,
    pub node_labels: &'a StringMap,
    /// What keeps the pod off the nodes of other pools.
    pub pool_terms: &'a [super::pools::Term],
    pub filter: &'a Filter,
    /// The address, on the peer, of the Service that leads to the home API.
    pub home_api: &'a str,
    pub cluster_domain: &'a str,
    /// The peer's name for each of the pod's claims.
    pub claims: &'a StringMap,
}

pub struct Translated {
    pub pod: Value,
    /// These can only be added to a pod that exists.
    pub ephemeral: Vec<EphemeralContainer>,
    /// What could not be honoured.
    pub losses: Vec<Cause>,
}

pub fn translate(home: &Pod, destination: &Destination) -> Translated {
    let mut downward = Downward { home, annotations: StringMap::new() };
    let mut spec = foreign_spec(home, destination);
    let mut ephemeral = spec.ephemeral_containers.take().unwrap_or_default();
    let uses_home_account = tokens::plan::foreign_account(home).is_none();
    let with_links = home.spec.as_ref().is_some_and(|spec| spec.enable_service_links != Some(false));
    let generated: Vec<_> = [(keys::HOME_API, uses_home_account), (keys::SERVICE_VARIABLES, with_links)]
        .into_iter()
        .filter_map(|(name, used)| used.then_some(name))
        .collect();

    let regular = spec
        .init_containers
        .iter_mut()
        .flatten()
        .chain(&mut spec.containers)
        .map(|container| (&mut container.env, &mut container.env_from, &mut container.volume_mounts));
    for (variables, sources, mounts) in regular.chain(
        ephemeral
            .iter_mut()
            .map(|container| (&mut container.env, &mut container.env_from, &mut container.volume_mounts)),
    ) {
        environment(variables, sources, &generated, &mut downward);
        mounts.iter_mut().for_each(|mounts| {
            mounts.retain(|mount: &VolumeMount| uses_home_account || !is_default_token(&mount.name))
        });
    }
    if let Some(volumes) = &mut spec.volumes {
        volumes.retain(|volume| uses_home_account || !is_default_token(&volume.name));
        volumes.iter_mut().for_each(|volume| volumes::translate(volume, destination, &mut downward));
    }

    // Selectors may use any label, so all travel. Binding sets the topology labels on each side.
    let mut labels = home.metadata.labels.clone().unwrap_or_default();
    labels.retain(|key, _| !is_our_key(key) && !key.starts_with("topology.kubernetes.io/"));
    let mut annotations = destination.filter.apply(home.metadata.annotations.clone().unwrap_or_default());
    annotations.extend(downward.annotations);
    annotations.insert(keys::HOME_NAME.to_owned(), super::name(home).to_owned());
    annotations.insert(keys::SENT.to_owned(), json!(Sent::of(&spec)).to_string());
    let metadata = destination.owner.metadata(super::name(home), super::uid(home), labels, annotations);
    Translated {
        pod: json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        ephemeral,
        losses: losses(home, destination.peer),
    }
}

/// As the first sources, generated variables yield to the user's own, as a kubelet's do.
fn environment(
    variables: &mut Option<Vec<EnvVar>>,
    sources: &mut Option<Vec<EnvFromSource>>,
    generated: &[&str],
    downward: &mut Downward,
) {
    for source in variables.iter_mut().flatten().filter_map(|variable| variable.value_from.as_mut()) {
        downward.redirect(source.field_ref.as_mut());
        source.config_map_key_ref.iter_mut().for_each(|reference| rename_root_ca(&mut reference.name));
    }
    let mut own = sources.take().unwrap_or_default();
    own.iter_mut()
        .filter_map(|source| source.config_map_ref.as_mut())
        .for_each(|reference| rename_root_ca(&mut reference.name));
    let from_map = |name: &&str| EnvFromSource {
        config_map_ref: Some(ConfigMapEnvSource { name: (*name).to_owned(), optional: None }),
        ..EnvFromSource::default()
    };
    *sources = non_empty(generated.iter().map(from_map).chain(own).collect());
}

fn foreign_spec(pod: &Pod, destination: &Destination) -> PodSpec {
    let home = pod.spec.clone().unwrap_or_default();
    let constraints = scheduling::abroad(
        &home,
        destination.node_spec,
        destination.node_labels,
        destination.owner,
        destination.pool_terms,
    );
    // No `..`: a field that Kubernetes adds must be decided here.
    let PodSpec {
        active_deadline_seconds,
        containers,
        dns_config,
        dns_policy,
        ephemeral_containers,
        host_aliases,
        host_ipc,
        host_network,
        host_pid,
        host_users,
        hostname,
        hostname_override,
        image_pull_secrets,
        init_containers,
        os,
        priority_class_name,
        readiness_gates,
        resources,
        restart_policy,
        runtime_class_name,
        security_context,
        set_hostname_as_fqdn,
        share_process_namespace,
        subdomain,
        termination_grace_period_seconds,
        volumes,
        // Translated above.
        affinity: _,
        node_selector: _,
        tolerations: _,
        topology_spread_constraints: _,
        // The peer's admission computes these, and refuses other values.
        overhead: _,
        preemption_policy: _,
        priority: _,
        // Home's scheduling and eviction.
        eviction_responders: _,
        node_name: _,
        scheduler_name: _,
        scheduling_gates: _,
        scheduling_group: _,
        // Replaced by home's tokens and variables.
        automount_service_account_token: _,
        enable_service_links: _,
        service_account: _,
        service_account_name: _,
        // A pod with these is not offloaded.
        resource_claims: _,
    } = home;
    let (classes, account) = (&destination.peer.classes, tokens::plan::foreign_account(pod));
    let may_end = |policy: &Option<String>| policy.as_ref().is_some_and(|policy| policy != "Always");
    let runs_once = may_end(&restart_policy) || containers.iter().any(|container| may_end(&container.restart_policy));
    // A replacement has another name, so the hostname is spelled out wherever Kubernetes allows that.
    let from_name = Some(names::cut(super::name(pod), 63)).filter(|name| names::is_dns_label(name)).map(str::to_owned);
    PodSpec {
        // A ReplicaSet cannot carry a deadline; for its pods we enforce it ourselves.
        active_deadline_seconds: active_deadline_seconds.filter(|_| runs_once),
        automount_service_account_token: Some(
            account.is_some() && volumes.iter().flatten().any(|volume| is_default_token(&volume.name)),
        ),
        enable_service_links: Some(false),
        host_aliases: non_empty(
            account
                .is_none()
                .then(|| home_api_alias(destination))
                .into_iter()
                .chain(host_aliases.unwrap_or_default())
                .collect(),
        ),
        hostname: hostname.or(from_name),
        priority_class_name: priority_class_name
            .and_then(|class| classes.priority.get(&class).cloned())
            .filter(|class| !class.is_empty()),
        runtime_class_name: runtime_class_name
            .map(|class| classes.runtime.get(&class).cloned().unwrap_or(class))
            .filter(|class| !class.is_empty()),
        service_account_name: account.map(str::to_owned),
        containers,
        dns_config,
        dns_policy,
        ephemeral_containers,
        host_ipc,
        host_network,
        host_pid,
        host_users,
        hostname_override,
        image_pull_secrets,
        init_containers,
        os,
        readiness_gates,
        resources,
        restart_policy,
        security_context,
        set_hostname_as_fqdn,
        share_process_namespace,
        subdomain,
        termination_grace_period_seconds,
        volumes,
        ..constraints
    }
}

/// The names that every API server's certificate covers, and that clients hard-code.
fn home_api_alias(destination: &Destination) -> HostAlias {
    let full = format!("kubernetes.default.svc.{}", destination.cluster_domain);
    let names = ["kubernetes.default", "kubernetes.default.svc", &full]
        .into_iter()
        .chain((destination.owner.namespace == "default").then_some("kubernetes"));
    HostAlias { ip: destination.home_api.to_owned(), hostnames: Some(names.map(str::to_owned).collect()) }
}

/// For a pod that reads its own address, where home knows it by an alias.
pub fn own_address_warning(home: &super::home::HomePod) -> Option<Cause> {
    let message = "The pod reads its own address from the downward API, but the clusters' pod ranges overlap, so home knows it by another. \
        If it advertises that address, pods at home cannot use it. Advertise a DNS name, or give the clusters disjoint ranges.";
    home.object.mentions(r#""fieldPath":"status.podIP"#).then(|| Cause::new("AddressIsAliased", message))
}

fn losses(pod: &Pod, peer: &ForeignClusterSpec) -> Vec<Cause> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    let mut losses = Vec::new();
    if let Some(class) = spec
        .priority_class_name
        .as_ref()
        .filter(|class| !class.is_empty() && !peer.classes.priority.contains_key(*class))
    {
        losses.push(Cause::new("PriorityNotMapped", format!("spec.priorityClassName {class} does not apply on the peer. Map it in the ForeignCluster's spec.classes.priority.")));
    }
    if let Some(scheduler) = spec.scheduler_name.as_ref().filter(|scheduler| *scheduler != "default-scheduler") {
        losses.push(Cause::new("SchedulerNotUsed", format!("spec.schedulerName {scheduler} chose the virtual node; on the peer, the default scheduler chooses the real one.")));
    }
    if !tokens::plan::may_send(peer) && !tokens::plan::wanted(pod, &ForeignClusterSpec::default()).is_empty() {
        let message = "The pod gets no service account token: the ForeignCluster sets spec.homeApi.sendTokens to false. If it needs none, set automountServiceAccountToken to false.";
        losses.push(Cause::new("TokensWithheld", message));
    }
    if spec.hostname.is_none()
        && names::cut(super::name(pod), 63).contains('.')
        && spec.restart_policy.as_deref() == Some("Always")
    {
        losses.push(Cause::new("HostnameMayChange", "A name with dots is not a valid spec.hostname, so a replacement of the foreign pod has another hostname. Set spec.hostname."));
    }
    losses
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::fixtures::{home_pod, owner, typed};
    use crate::nodes::plan::partition::node_specs;

    pub fn translated(patch: &str, peer: &str) -> Translated {
        let peer = typed(&format!("kubeconfigSecretRef: {{name: s}}\n{peer}"));
        let destination = Destination {
            owner: &owner(),
            node_spec: &node_specs("farm", &peer).pop().unwrap(),
            peer: &peer,
            node_labels: &StringMap::new(),
            pool_terms: &[],
            filter: &Filter::default(),
            home_api: "10.96.0.9",
            cluster_domain: "cluster.local",
            claims: &typed("{data: pvc-1, web-scratch: pvc-2}"),
        };
        translate(&serde_json::from_value(home_pod(patch)).unwrap(), &destination)
    }

    const ACCOUNT: &str = "
        spec:
          serviceAccountName: robot
          containers: [{name: main, volumeMounts: [{name: kube-api-access-x, mountPath: /account}]}]
          volumes:
          - name: kube-api-access-x
            projected:
              sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3607}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}";

    #[test]
    fn a_pod_with_everything() {
        let pod = "
            metadata:
              labels: {app.kubernetes.io/instance: shop, spillway.dev/home: forged}
              annotations: {note: kept, argocd.argoproj.io/tracking-id: x}
            spec:
              activeDeadlineSeconds: 60
              priority: 5
              priorityClassName: gold
              preemptionPolicy: Never
              runtimeClassName: sandbox
              overhead: {cpu: 1m}
              schedulerName: batch
              subdomain: web
              readinessGates: [{conditionType: x/y}]
              nodeSelector: {spillway.dev/peer: farm, tier: cheap, kubernetes.io/arch: arm64}
              tolerations:
              - {key: spillway.dev/virtual-node, operator: Exists}
              - {key: node.kubernetes.io/not-ready, operator: Exists}
              - {key: spot, operator: Exists}
              affinity:
                podAntiAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                  - {topologyKey: kubernetes.io/hostname, namespaces: [shop], matchLabelKeys: [hash]}
                  - {topologyKey: spillway.dev/peer}
              topologySpreadConstraints:
              - {topologyKey: zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, matchLabelKeys: [hash], labelSelector: {matchExpressions: [{key: hash, operator: In, values: [a]}]}}
              containers:
              - name: main
                image: app
                envFrom: [{secretRef: {name: own}}]
                env:
                - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              volumes:
              - {name: data, persistentVolumeClaim: {claimName: data}}
              - {name: scratch, ephemeral: {}}
              - {name: self, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}";
        let peer = "node: {labels: {tier: cheap}}\nclasses: {runtime: {sandbox: gvisor}}\npools: [{name: gpu, nodeSelector: {gpu: a100}, tolerations: [{key: gpu, operator: Exists}]}]";
        let result = translated(pod, peer);
        assert_eq!(
            result.losses.iter().map(|loss| loss.reason).collect::<Vec<_>>(),
            ["PriorityNotMapped", "SchedulerNotUsed"]
        );
        insta::assert_yaml_snapshot!(result.pod);
    }

    #[test]
    fn the_account_is_homes_or_none_or_the_peers() {
        let foreign =
            format!("{ACCOUNT}\n        metadata: {{annotations: {{spillway.dev/foreign-service-account: cloud}}}}");
        let specs =
            [translated(ACCOUNT, ""), translated(ACCOUNT, "homeApi: {sendTokens: false}"), translated(&foreign, "")]
                .map(|result| result.pod["spec"].clone());
        insta::assert_yaml_snapshot!(specs);
    }

    #[test]
    fn hostnames_are_kept_where_kubernetes_allows() {
        let long = format!("{}-b", "a".repeat(62));
        for (name, hostname) in [("web-0", json!("web-0")), (&long, json!("a".repeat(62))), ("a.b", Value::Null)] {
            assert_eq!(translated(&format!("metadata: {{name: {name}}}"), "").pod["spec"]["hostname"], hostname);
        }
    }
}
