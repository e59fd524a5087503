//! Kinds that a ForeignCluster names, with real CRDs.

use crate::harness::*;

fn define(cluster: &Api, kind: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let version = "{name: v1, served: true, storage: true, subresources: {status: {}}, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}";
    let (name, spec) = (
        format!("{plural}.kinds.lab.test"),
        format!(
            "{{group: kinds.lab.test, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{version}]}}"
        ),
    );
    cluster.make("CustomResourceDefinition", &name, &format!("spec: {spec}"));
    cluster.wait("customresourcedefinitions", &name, |definition| holds(definition, "Established"));
}

#[test]
fn a_kind_is_copied_once_it_is_on_both_sides_and_granted() {
    let t = Case::with_own_peer(Site::Peer, "--reflect widgets.kinds.lab.test,gadgets.kinds.lab.test");
    for kind in ["Widget", "Gadget", "Gizmo"] {
        define(&t.home, kind);
    }
    for kind in ["Widget", "Gizmo"] {
        define(&t.peer, kind);
    }
    let kinds = json!(
        ["widgets", "gadgets", "gizmos"]
            .map(|plural| json!({"group": "kinds.lab.test", "resource": plural, "statusBack": plural == "widgets"}))
    );
    t.configure(&format!("reflect: {kinds}"));
    t.offload("strategy: Manual");
    assert_contains(&t.reason("KindsReflected", "InsufficientRights"), "chart's value reflect");
    let mut helm = tool("helm");
    helm.args([
        "upgrade",
        "spillway",
        "-n",
        "spillway-system",
        "--reuse-values",
        "--set-json",
        &format!("reflect={kinds}"),
    ]);
    run(helm.arg(lab_file("chart.tgz")), "").ok();

    let asking = "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, spec: {size: 1}}";
    for (kind, name) in [("Widget", "asked"), ("Gadget", "missing"), ("Gizmo", "refused")] {
        t.home.make(kind, name, asking);
    }
    t.home.make("Widget", "named", "spec: {}");
    t.peer.wait("widgets", "asked", |copy| copy["spec"]["size"] == 1);
    t.home.patch("widgets", "asked", "spec: {size: 2}");
    t.peer.wait("widgets", "asked", |copy| copy["spec"]["size"] == 2);
    t.peer.patch("widgets", "asked/status", "status: {phase: Done}");
    t.home.wait("widgets", "asked", |source| source["status"]["phase"] == "Done");
    assert_eq!(t.peer.get("widgets", "named"), Value::Null);

    assert_contains(&t.home.event("missing", "KindMissing"), "Install that CRD there");
    t.pod(
        "app",
        IDLE,
        "spec: {volumes: [{name: v, csi: {driver: a.test, volumeAttributes: {widget: named, gadget: missing}}}]}",
    );
    t.home.wait("pods", "app", |pod| pod["status"]["reason"] == "KindMissing");
    define(&t.peer, "Gadget");
    t.peer.exists("pods", "app");
    assert!(t.peer.get("widgets", "named").is_object() && t.peer.get("gadgets", "missing").is_object());

    let told = t.home.event("refused", "TermMissing");
    spillway(&format!("{} --kubeconfig @peer", told.split_once("run: spillway ").unwrap().1)).ok();
    t.peer.exists("gizmos", "refused");
    t.reason("KindsReflected", "KindsReflected");
    t.home.delete("widgets", "asked");
    t.peer.gone("widgets", "asked");
    t.configure("reflect: null");
    t.peer.gone("gizmos", "refused");
    spillway("invite x --dry-run --reflect rolebindings.rbac.authorization.k8s.io").says(2, "RESOURCE.GROUP");
}

#[test]
fn copies_go_although_their_kind_left_the_spec_while_the_peer_was_away() {
    let relay = servers::relay(servers::free_port());
    let t = Case::behind(&relay);
    define(&t.home, "Trinket");
    define(&t.peer, "Trinket");
    let rule = "{apiGroups: [kinds.lab.test], resources: [trinkets], verbs: [list, watch]}";
    t.borrow(&t.home, "ClusterRole", "clusterroles", &t.name, &format!("rules: [{rule}]"));
    let reference = format!("roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {}}}", t.name);
    let operator = "subjects: [{kind: ServiceAccount, name: spillway, namespace: spillway-system}]";
    t.borrow(&t.home, "ClusterRoleBinding", "clusterrolebindings", &t.name, &format!("{{{reference}, {operator}}}"));
    let account = t.home.get("foreignclusters", &t.name)["status"]["account"].take();
    spillway(&format!("invite {} --kubeconfig @peer --reflect trinkets.kinds.lab.test", text(&account))).ok();
    t.configure("reflect: [{group: kinds.lab.test, resource: trinkets}]");
    t.offload("strategy: Manual");
    t.home.make("Trinket", "copied", "metadata: {annotations: {spillway.dev/reflect: 'true'}}");
    t.peer.exists("trinkets", "copied");
    t.peer.make("Trinket", "theirs", "spec: {}");
    let record =
        || t.home.get("foreignclusters", &t.name)["metadata"]["annotations"]["spillway.dev/copied-kinds"].take();

    let port = relay.port;
    drop(relay);
    t.home.wait("foreignclusters", &t.name, |peer| !holds(peer, "Connected"));
    t.home.patch("foreignclusters", &t.name, "spec: {reflect: null}");
    t.home.wait("foreignclusters", &t.name, |peer| {
        text(&condition(peer, "KindsReflected")["message"]).contains("No further")
    });
    let _relay = servers::relay(port);
    t.peer.gone("trinkets", "copied");
    until(record, Value::is_null);
    assert_eq!(t.peer.names("trinkets", ""), ["theirs"]);
}

#[test]
fn a_kind_that_cannot_be_looked_up_holds_only_the_pods_that_name_it() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    let service = "service: {namespace: default, name: nowhere}, insecureSkipTLSVerify: true";
    let spec = format!(
        "spec: {{group: broken.lab.test, version: v1, groupPriorityMinimum: 1, versionPriority: 1, {service}}}"
    );
    t.borrow(&t.home, "APIService", "apiservices", "v1.broken.lab.test", &spec);
    until(|| t.home.raw("/apis/broken.lab.test"), Result::is_ok).unwrap();
    t.configure("reflect: [{group: broken.lab.test, resource: vaults}]");
    for (pod, attribute) in [("naming", "vault"), ("other", "size")] {
        let volume = format!("{{name: v, csi: {{driver: a.test, volumeAttributes: {{{attribute}: a}}}}}}");
        t.pod(pod, IDLE, &format!("spec: {{volumes: [{volume}]}}"));
    }
    t.peer.exists("pods", "other");
    t.home.wait("pods", "naming", |pod| {
        text(&pod["status"]["message"]).contains("Cannot look up vaults.broken.lab.test")
    });
}
