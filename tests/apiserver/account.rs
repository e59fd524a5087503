//! What a scoped account may and may not do on the peer.

use crate::guests::as_lender;
use crate::harness::account::{assert_refused, invite, labels};
use crate::harness::*;

const POD: &str = "containers: [{name: main, image: 'busybox:1'}]";
const CLAIM: &str = "accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}";

fn bind(api: &Api, role: &str, subject: &str) -> Result<Value, String> {
    api.try_create(yaml(&format!(
        "{{kind: RoleBinding, metadata: {{generateName: b}}, roleRef: {{kind: ClusterRole, name: '{role}'}}, subjects: [{{kind: ServiceAccount, name: spillway, namespace: spillway-account-{subject}}}]}}"
    )))
}

/// The account, in a namespace that it has made for itself.
fn settle(t: &Case, account: &str, flags: &str) -> Api {
    let api = invite(t, account, flags).within(account);
    api.make("Namespace", account, &format!("metadata: {{labels: {{{}}}}}", labels(account)));
    bind(&api, &format!("spillway:{account}:workload"), account).unwrap();
    until(|| api.try_make("Pod", "fine", &format!("spec: {{schedulingGates: [{{name: g}}], {POD}}}")), Result::is_ok)
        .unwrap();
    api
}

#[test]
fn the_account_is_refused_all_that_reaches_beyond_its_namespaces() {
    let t = Case::plain(Site::Peer);
    let (name, other) = (&t.name, &format!("{}b", t.name));
    let (api, _) = (settle(&t, name, "--token-lifetime 1h"), settle(&t, other, ""));
    let (own, theirs, role) =
        (api.within(&format!("spillway-account-{name}")), api.within(other), format!("spillway:{name}:workload"));
    let namespace = |name: &str, metadata: &str| api.try_make("Namespace", name, &format!("metadata: {{{metadata}}}"));
    let labelled = format!("labels: {{{}}}", labels(name));
    let pod = |spec: &str| api.try_make("Pod", "bad", &format!("spec: {{{POD}, {spec}}}"));
    let service = |spec: &str| api.try_make("Service", "bad", &format!("spec: {{ports: [{{port: 1}}], {spec}}}"));
    assert_refused(vec![
        (namespace("x", ""), "tenant"),
        (namespace("x", &format!("labels: {{{}}}", labels(other))), "tenant"),
        (namespace("x", &labelled.replace("baseline", "privileged")), "enforce=baseline"),
        (
            namespace("x", &labelled.replace('}', ", pod-security.kubernetes.io/enforce-version: v1.0}")),
            "only Spillway's labels",
        ),
        (
            namespace("x", &format!("{labelled}, annotations: {{scheduler.alpha.kubernetes.io/node-selector: a}}")),
            "only Spillway's labels",
        ),
        (namespace("kube-x", &labelled), "reserved"),
        (namespace("spillway-account-x", &labelled), "reserved"),
        (
            api.try_patch("namespaces", name, "metadata: {labels: {pod-security.kubernetes.io/enforce: privileged}}"),
            "cannot patch",
        ),
        (api.try_patch("namespaces", name, "metadata: {labels: {spillway.dev/tenant: null}}"), "cannot patch"),
        (api.try_patch("namespaces", name, "metadata: {labels: {other: x}}"), "cannot patch"),
        (api.try_patch("namespaces", name, "metadata: {annotations: {other: x}}"), "cannot patch"),
        (api.try_patch("namespaces", name, "metadata: {finalizers: [lab.test/hold]}"), "cannot patch"),
        (api.try_patch("namespaces", other, "metadata: {labels: {spillway.dev/peer: x}}"), "cannot patch"),
        (api.try_patch("namespaces", "default", &format!("metadata: {{{labelled}}}")), "cannot patch"),
        (api.try_delete("namespaces", other), "this account made"),
        (api.try_delete("namespaces", &own.namespace), "this account made"),
        (bind(&api, "cluster-admin", name), "not currently held"),
        (bind(&api, &role, other), "only to this account"),
        (bind(&theirs, &role, name), "this account's namespaces"),
        (bind(&own, &role, name), "this account's namespaces"),
        (own.post("serviceaccounts", "spillway/token", "spec: {expirationSeconds: 7200}"), "at most 3600"),
        (own.try_make("Secret", "x", "{}"), "cannot create"),
        (api.post("serviceaccounts", "default/token", "{}"), "cannot create"),
        (api.try_make("ServiceAccount", "x", "{}"), "cannot create"),
        (api.try_make("Role", "x", "{}"), "cannot create"),
        (api.try_get("nodes", "peer-1/proxy/pods"), "nodes/proxy"),
        (api.within("").try_get("secrets", ""), "cannot list"),
        (theirs.try_get("pods", "fine/log"), "cannot get"),
        (theirs.try_delete("pods", "fine"), "cannot delete"),
        (theirs.try_make("ConfigMap", "x", "{}"), "cannot create"),
        (api.try_patch("pods", "fine/status", "status: {podIP: 10.2.1.1}"), "addresses may not"),
        (pod("hostNetwork: true"), "PodSecurity"),
        (pod("nodeName: peer-1"), "name its node"),
        (pod("priorityClassName: system-node-critical"), "system priority"),
        (service("externalIPs: [192.0.2.1]"), "externalIPs"),
        (service("type: LoadBalancer"), "--load-balancers"),
        (
            api.try_make("PersistentVolumeClaim", "bad", &format!("spec: {{{CLAIM}, volumeName: theirs}}")),
            "name its volume",
        ),
    ]);
    api.make("ReplicaSet", "sly", &format!("spec: {{selector: {{matchLabels: {{a: b}}}}, template: {{metadata: {{labels: {{a: b}}}}, spec: {{nodeName: peer-1, {POD}}}}}}}"));
    api.wait("replicasets", "sly", |set| text(&condition(set, "ReplicaFailure")["message"]).contains("name its node"));
    // The peer's admin prepares data here. An object with an owner may be a powerful controller's work for the account.
    let (admin, pinned) = (t.peer.within(name), format!("spec: {{nodeName: peer-1, {POD}}}"));
    admin.make("Pod", "fill", &pinned);
    admin.make("PersistentVolumeClaim", "mirror", &format!("spec: {{{CLAIM}, volumeName: theirs}}"));
    let owner = "metadata: {ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: sly, uid: u}]}";
    assert_refused(vec![(admin.try_make("Pod", "owned", &format!("{{{owner}, {pinned}}}")), "name its node")]);
    admin.kubectl(&["delete", "pod", "fill", "--force"]);
    admin.delete("persistentvolumeclaims", "mirror");
    admin.gone("persistentvolumeclaims", "mirror");

    spillway(&format!("invite {name} --revoke --kubeconfig @peer")).ok();
    until(|| api.try_list("nodes", ""), |listed| listed.as_ref().is_err_and(|error| error.starts_with("401")))
        .unwrap_err();
    assert!(t.peer.get("namespaces", name).is_null() && t.peer.within(other).get("pods", "fine").is_object());
}

#[test]
fn a_plain_invitation_gives_no_hold_on_other_tenants_and_each_refusal_names_its_flag() {
    let t = Case::plain(Site::Peer);
    t.borrow(&t.peer, "PriorityClass", "priorityclasses", &t.name, "value: 1");
    let api = settle(&t, &t.name, "");
    let pod = |limits: &str, spec: &str| {
        let containers = format!("[{{name: main, image: x, resources: {{limits: {{{limits}}}}}}}]");
        api.try_make(
            "Pod",
            "",
            &format!("{{metadata: {{generateName: p}}, spec: {{containers: {containers}, {spec}}}}}"),
        )
    };
    let tolerating = |key: &str| format!("tolerations: [{{key: {key}, operator: Exists}}]");
    let control_plane = "node-role.kubernetes.io/control-plane";
    let attempts = || {
        let backend = "spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}";
        vec![
            (api.within("").try_get("pods", ""), "cannot list"),
            (pod("", &tolerating(control_plane)), "--tolerations"),
            (pod(&format!("{control_plane}: 0"), &tolerating(control_plane)), "--tolerations"),
            (pod("cpu: 1", &tolerating("cpu")), "--tolerations"),
            (pod("", &tolerating("lab.test/gpu")), "--tolerations"),
            (pod("", &format!("priorityClassName: {}", t.name)), "--priority-classes"),
            (api.try_make("Service", "web", "spec: {type: NodePort, ports: [{port: 1}]}"), "--node-ports"),
            (api.try_make("Ingress", "web", backend), "--ingress-classes"),
        ]
    };
    assert_refused(attempts());
    pod("lab.test/gpu: 1", &tolerating("lab.test/gpu")).unwrap();

    let all = format!("--read-pods --tolerations * --priority-classes {} --node-ports --ingress-classes *", t.name);
    as_lender(&t, &all).ok();
    let is_let_in = |(attempt, _): &(Result<Value, String>, &str)| {
        attempt.as_ref().err().is_none_or(|error| error.starts_with("409"))
    };
    until(attempts, |attempts| attempts.iter().all(is_let_in));
    let admitted = pod("", &format!("priorityClassName: {}, {}", t.name, tolerating("spot"))).unwrap();

    as_lender(&t, "--tolerations= --priority-classes=").ok();
    until(|| pod("", &tolerating("spot")), Result::is_err).unwrap_err();
    api.patch("pods", name_of(&admitted), "metadata: {labels: {still: served}}");
}

#[test]
fn the_admin_can_limit_classes_and_tolerations_and_inviting_again_keeps_that() {
    let t = Case::plain(Site::Peer);
    t.borrow(&t.peer, "PriorityClass", "priorityclasses", &t.name, "value: 1");
    t.borrow(&t.peer, "RuntimeClass", "runtimeclasses", &t.name, "handler: runc");
    settle(
        &t,
        &t.name,
        "--priority-classes= --runtime-classes=gvisor --storage-classes=slow --ingress-classes= --tolerations=gpu --durable",
    );
    let api = invite(&t, &t.name, "").within(&t.name);
    let pod =
        |spec: &str| api.try_make("Pod", "pod", &format!("spec: {{schedulingGates: [{{name: g}}], {POD}, {spec}}}"));
    let claim = |body: &str| api.try_make("PersistentVolumeClaim", "claim", body);
    assert_refused(vec![
        (pod(&format!("priorityClassName: {}", t.name)), "priorityClassName must be one of []"),
        (pod(&format!("runtimeClassName: {}", t.name)), "gvisor"),
        (pod("tolerations: [{operator: Exists}]"), "may tolerate only"),
        (claim(&format!("spec: {{{CLAIM}, storageClassName: fast}}")), "slow"),
        (
            api.try_make("Ingress", "web", "spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}"),
            "ingressClassName",
        ),
    ]);
    pod("tolerations: [{key: gpu, operator: Exists}]").unwrap();
    claim(&format!("spec: {{{CLAIM}, storageClassName: slow}}")).unwrap();
    assert!(
        claims_of(text(&yaml(&std::fs::read_to_string(&api.kubeconfig).unwrap())["users"][0]["user"]["token"]))["exp"]
            .is_null()
    );

    spillway(&format!("invite {} --revoke --kubeconfig @peer", t.name)).says(1, "--delete-data");
    until(|| api.try_list("nodes", ""), Result::is_err).unwrap_err();
    assert!(t.peer.get("persistentvolumeclaims", "claim").is_object());
    spillway(&format!("invite {} --revoke --delete-data --kubeconfig @peer", t.name)).ok();
}
