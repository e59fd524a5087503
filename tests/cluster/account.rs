//! What a scoped account may and may not do on the peer.

use crate::harness::*;

const POD: &str = "containers: [{name: main, image: 'busybox:1'}]";
const CLAIM: &str = "accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}";

/// A client with the credential in an invitation.
pub fn invite(t: &Case, account: &str, flags: &str) -> Api {
    let invitation = t.file(account, spillway(&format!("invite {account} --kubeconfig @peer {flags}")).ok());
    let objects: Value =
        serde_json::from_str(&spillway(&format!("peer x --invitation {invitation} --dry-run -o json")).ok()).unwrap();
    Api::from_file(
        t.file(&format!("{account}-kubeconfig"), decode(&objects["items"][0]["data"]["kubeconfig"])).as_ref(),
    )
}

fn labels(account: &str) -> String {
    format!("spillway.dev/tenant: {account}, pod-security.kubernetes.io/enforce: baseline")
}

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

#[track_caller]
fn assert_refused(attempts: Vec<(Result<Value, String>, &str)>) {
    for (index, (attempt, words)) in attempts.into_iter().enumerate() {
        assert!(
            attempt.as_ref().is_err_and(|error| error.starts_with("403") && error.contains(words)),
            "attempt {index}: wanted {words:?}, got {attempt:?}"
        );
    }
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

    spillway(&format!("invite {name} --revoke --kubeconfig @peer")).ok();
    until(|| api.try_list("nodes", ""), |listed| listed.as_ref().is_err_and(|error| error.starts_with("401")))
        .unwrap_err();
    assert!(t.peer.get("namespaces", name).is_null() && t.peer.within(other).get("pods", "fine").is_object());
}

#[test]
fn the_admin_can_limit_classes_and_tolerations_and_inviting_again_keeps_that() {
    let t = Case::plain(Site::Peer);
    t.borrow(&t.peer, "PriorityClass", "priorityclasses", &t.name, "value: 1");
    t.borrow(&t.peer, "RuntimeClass", "runtimeclasses", &t.name, "handler: runc");
    settle(
        &t,
        &t.name,
        "--priority-classes= --runtime-classes=gvisor --storage-classes=slow --ingress-classes= --tolerations=gpu,it's\"odd --durable",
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

#[test]
fn reserved_namespaces_come_with_a_quota_and_need_no_view_of_other_pods() {
    let t = Case::with_own_peer(Site::Peer, "--reserve $NAME-given:pods=1 --capacity cpu=4,memory=4Gi");
    let (given, account) = (
        t.peer.within(&format!("{}-given", t.name)),
        t.home.get("foreignclusters", &t.name)["status"]["account"].clone(),
    );
    spillway(&format!("offload {0} --peer {0} --strategy manual", t.name))
        .says(0, &format!("this namespace is {}", given.namespace));
    t.pod("first", IDLE, "{}");
    t.home.ready("first");
    t.pod("second", IDLE, "{}");
    assert_contains(&t.home.event("second", "ForeignRefused"), "exceeded quota");
    assert_eq!(t.home.get("nodes", &t.node())["status"]["allocatable"], yaml("{cpu: '4', memory: 4Gi, pods: '110'}"));

    let api = invite(&t, text(&account), "").within(&given.namespace);
    assert_refused(vec![
        (api.try_delete("resourcequotas", "spillway"), "cannot delete"),
        (api.try_delete("namespaces", &given.namespace), "cannot delete"),
        (
            api.try_make("Namespace", "x", &format!("metadata: {{labels: {{{}}}}}", labels(text(&account)))),
            "cannot create",
        ),
        (api.within("").try_get("pods", ""), "cannot list"),
    ]);
    let mut rival = Case::plain(Site::Peer);
    rival.foreign_cluster.clone_from(&t.name);
    spillway(&format!("offload {} --peer {}", rival.name, t.name)).says(1, "is taken");
    drop(rival);

    spillway(&format!("unoffload {}", t.name)).ok();
    until(
        || {
            ["pods", "secrets", "configmaps", "services"]
                .map(|plural| given.names(plural, &format!("spillway.dev/namespace={}", t.name)))
                .concat()
        },
        Vec::is_empty,
    );
    assert!(given.get("resourcequotas", "spillway").is_object());
}

#[test]
fn the_token_is_renewed_into_the_operators_own_secret() {
    let t = Case::with_own_peer(Site::Peer, "--token-lifetime 48h");
    let secrets = t.home.within("spillway-system");
    let life = |name: String| {
        let kubeconfig = decode(&secrets.exists("secrets", &name)["data"]["kubeconfig"]);
        assert!(!kubeconfig.contains("client-key"), "the admin's credential was stored");
        let claims = claims_of(text(&yaml(&kubeconfig)["users"][0]["user"]["token"]));
        (claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap()) / 3600
    };
    assert_eq!([life(format!("spillway-peer-{}", t.name)), life(format!("spillway-credential-{}", t.name))], [24, 48]);

    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    let foreign = t.peer.get("pods", "app");
    let renewed = || secrets.get("secrets", &format!("spillway-credential-{}", t.name))["data"].take();
    let before = renewed();
    spillway(&format!("peer {} --peer-kubeconfig @peer", t.name)).ok();
    let other = t.file("other", spillway(&format!("invite {}-other --kubeconfig @peer", t.name)).ok());
    spillway(&format!("peer {} --invitation {other}", t.name)).says(1, "Unoffload them first");
    t.home.make("ConfigMap", "later", "{}");
    t.peer.exists("configmaps", "later");
    assert_eq!(uid_of(&t.peer.get("pods", "app")), uid_of(&foreign));
    until(renewed, |now| *now != before);
    assert_eq!(life(format!("spillway-credential-{}", t.name)), 48);
}
