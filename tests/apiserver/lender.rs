//! What the peer's admin can do to an account that is in use, and what home makes of it.

use crate::guests::{as_lender, guest, run_on_peer};
use crate::harness::account::invite;
use crate::harness::*;

fn has_taint(node: &Value, key: &str) -> bool {
    items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == key && taint["effect"] == "NoSchedule")
}

fn events_of_the_peer(t: &Case) -> Api {
    t.home.within("default")
}

#[test]
fn one_term_changes_alone_and_both_sides_are_told() {
    let t = guest("--durable --pod-security restricted --tolerations gpu --reserve $NAME:pods=5,requests.cpu=2");
    assert_contains(&t.reason("TermsKnown", "TermsKnown"), "--pod-security: restricted");
    let listed =
        || yaml(&spillway(&format!("accounts {} -o json --kubeconfig @peer", t.name)).ok())["accounts"][0].take();
    let token = || t.peer.within(&format!("spillway-account-{}", t.name)).get("secrets", "spillway-token");
    let before = listed();
    let durable = token();

    let changed = as_lender(&t, &format!("--load-balancers --reserve {}:pods=9", t.name));
    changed.says(0, "Changed --load-balancers: false -> true");
    assert!(changed.out.is_empty() && !changed.err.contains("spillway peer"), "{changed:?}");
    let difference = json!({"--load-balancers": "true", format!("--reserve {}", t.name): "pods=9,requests.cpu=2"});
    assert_eq!(listed()["terms"], merged(before["terms"].clone(), &difference));
    assert_eq!(token(), durable);
    assert_contains(&events_of_the_peer(&t).event(&t.name, "TermsChanged"), "--load-balancers: true");
    spillway(&format!("accounts {} --kubeconfig @peer", t.name)).says(0, "quota pods: 0 of 9");
    spillway("status --kubeconfig @peer").says(1, "run: spillway accounts");
    spillway("accounts nobody --kubeconfig @peer").says(1, "has no account nobody");

    let ended = as_lender(&t, "--durable=false");
    ended.says(0, "The durable token has ended");
    ended.says(0, "BEGIN SPILLWAY");
    for (flags, words) in [("--durable --valid-for 1h", "never expires"), ("--image x", "--network tunnel")] {
        as_lender(&t, flags).says(1, words);
    }
}

#[test]
fn without_a_view_of_other_pods_home_counts_its_own_where_they_are() {
    let t = guest("");
    let gpu = t.stock(&[("peer-1", 2), ("peer-2", 2)]);
    let offers = |amount: &str| t.home.wait("nodes", &t.node(), |node| node["status"]["allocatable"][&gpu] == amount);
    offers("4");
    t.offload("strategy: Overflow");
    // Placement would pack the two onto one node.
    for (name, node) in [("first", "peer-1"), ("second", "peer-2")] {
        t.pod(name, IDLE, &t.wanting(1));
        run_on_peer(&t, name, node);
    }
    let unplaced = "spec: {nodeSelector: null, tolerations: null, schedulingGates: [{name: lab.test/wait}]}";
    t.pod("large", IDLE, &format!("{{{unplaced}, {}}}", t.wanting(2)));
    t.home.patch("pods", "large", "spec: {schedulingGates: null}");
    t.explains("large", "the most that one node has free is 1");

    let container = format!("{{name: main, image: x, resources: {{limits: {{{gpu}: 1}}}}}}");
    t.peer.make("Pod", "theirs", &format!("spec: {{nodeName: peer-1, containers: [{container}]}}"));
    as_lender(&t, "--read-pods").ok();
    offers("3");
    as_lender(&t, "--read-pods=false").ok();
    offers("4");
    t.reason("Ready", "Ready");
}

#[test]
fn a_toleration_that_is_of_no_use_stays_home_and_a_pools_refusal_names_the_flag() {
    let t = guest("");
    t.offload("strategy: Manual");
    let tolerations = "[{key: spillway.dev/virtual-node, operator: Exists}, {key: homes-own, operator: Exists}]";
    t.pod("app", IDLE, &format!("spec: {{tolerations: {tolerations}}}"));
    assert!(!t.peer.exists("pods", "app")["spec"].to_string().contains("homes-own"));

    t.configure("pools: [{name: spot, nodeSelector: {spot: 'yes'}, capacity: {fixed: {cpu: 1}}, tolerations: [{key: spot, operator: Exists}]}]");
    t.pod("pooled", IDLE, "spec: {nodeSelector: {spillway.dev/pool: spot}}");
    assert_contains(&t.home.event("pooled", "ForeignRefused"), &format!("spillway invite {} --tolerations", t.name));
    as_lender(&t, "--tolerations spot").ok();
    t.peer.exists("pods", "pooled");
}

#[test]
fn rotating_ends_every_old_credential_and_keeps_the_work() {
    let t = guest("");
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    let foreign = run_on_peer(&t, "app", "peer-1");
    let kept = t.home.within("spillway-system").exists("secrets", &format!("spillway-credential-{}", t.name));
    let renewed = Api::from_file(t.file("renewed", decode(&kept["data"]["kubeconfig"])).as_ref());
    let old = [renewed, invite(&t, &t.name, ""), invite(&t, &t.name, "--durable")];

    let fresh = t.file("fresh", as_lender(&t, "--rotate").ok());
    for holder in old {
        assert!(holder.try_list("nodes", "").unwrap_err().starts_with("401"));
    }
    t.reason("Connected", "CredentialRejected");
    let node = t.home.wait("nodes", &t.node(), |node| condition(node, "Ready")["reason"] == "CredentialRejected");
    assert!(holds(&node, "Ready") && has_taint(&node, "spillway.dev/refusing"), "{node}");

    spillway(&format!("peer {} --no-canary --invitation {fresh}", t.name)).ok();
    t.home.wait("nodes", &t.node(), |node| !has_taint(node, "spillway.dev/refusing"));
    t.home.ready("app");
    assert_eq!(uid_of(&t.peer.get("pods", "app")), uid_of(&foreign));
}

#[test]
fn a_missing_right_closes_the_peer_and_its_pods_are_still_served() {
    let relay = servers::relay(0);
    let port = relay.port;
    let t = Case::behind(&relay);
    let account = text(&t.home.get("foreignclusters", &t.name)["status"]["account"]).to_owned();
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    run_on_peer(&t, "app", "peer-1");
    let ready_since = || {
        [t.home.get("nodes", &t.node()), t.home.get("pods", "app")]
            .map(|object| (holds(&object, "Ready"), condition(&object, "Ready")["lastTransitionTime"].take()))
    };
    let before = ready_since();

    t.peer.delete("clusterrolebindings", &format!("spillway:{account}"));
    assert_contains(&t.reason("Ready", "InsufficientRights"), "get namespaces");
    t.home.wait("nodes", &t.node(), |node| has_taint(node, "spillway.dev/refusing"));
    // A watch outlives its right until it is started again.
    drop(relay);
    let _relay = servers::relay(port);
    t.reason("Synced", "WatchFailing");
    assert!(holds(&t.home.get("foreignclusters", &t.name), "Connected"));
    t.home.patch("pods", "app", "metadata: {labels: {tier: gold}}");
    t.peer.wait("pods", "app", |pod| pod["metadata"]["labels"]["tier"] == "gold");
    t.peer.patch("pods", "app/status", "status: {containerStatuses: [{name: main, image: x, imageID: x, ready: true, restartCount: 3, state: {running: {}}}]}");
    t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == 3);

    spillway(&format!("invite {account} --kubeconfig @peer")).ok();
    t.reason("Ready", "Ready");
    t.home.wait("nodes", &t.node(), |node| !has_taint(node, "spillway.dev/refusing"));
    assert_eq!(ready_since(), before);
}

#[test]
fn a_notice_moves_what_can_move_and_a_kept_namespace_holds_only_volumes() {
    let t = guest("");
    t.offload("strategy: Manual");
    t.home.make("Secret", "login", "stringData: {K: secret}");
    t.service("web", "{}");
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 1");
    t.pod("work", IDLE, "{spec: {restartPolicy: Never}, main: {envFrom: [{secretRef: {name: login}}]}}");
    t.pod("bare", IDLE, "{}");
    let web = until(|| t.peer.names("pods", "app=web"), |pods| pods.len() == 1).remove(0);
    run_on_peer(&t, "work", "peer-1");
    run_on_peer(&t, "bare", "peer-1");
    t.peer.make("PersistentVolumeClaim", "data", UNBOUND_CLAIM);
    t.peer.exists("services", "web");

    let steps = as_lender(&t, "--revoke --dry-run").ok();
    for step in ["give notice", "delete pod $/work", "keep claim $/data", "empty namespace $"] {
        assert_contains(&steps, &format!("would {}", step.replace('$', &t.name)));
    }
    assert!(!spillway(&format!("accounts {} --kubeconfig @peer", t.name)).ok().contains("notice"));

    std::thread::scope(|scope| {
        let withdrawn = scope.spawn(|| as_lender(&t, "--revoke --notice 100s"));
        t.reason("Ready", "NoticeGiven");
        as_lender(&t, "").says(0, "notice is withdrawn");
        withdrawn.join().unwrap().says(1, "the account stays");
        t.reason("Ready", "Ready");

        let revoked = scope.spawn(|| as_lender(&t, "--revoke"));
        let announcement = t.reason("Ready", "NoticeGiven");
        spillway(&format!("status {}", t.name)).says(0, &announcement);
        assert_contains(&events_of_the_peer(&t).event(&t.name, "NoticeGiven"), "revokes our account at 2");
        t.home.wait("nodes", &t.node(), |node| has_taint(node, "spillway.dev/suspended") && holds(node, "Ready"));
        t.home.gone("pods", &web);
        for pod in ["work", "bare"] {
            assert_contains(&t.home.event(pod, "NoticeGiven"), "ends this pod");
            assert!(t.home.get("pods", pod)["metadata"]["deletionTimestamp"].is_null());
        }
        assert!(!revoked.is_finished());

        t.peer.patch("pods", "work/status", "status: {phase: Succeeded}");
        t.peer.wait("pods", "bare", |pod| pod["metadata"]["deletionTimestamp"].is_string());
        t.peer.make("Secret", "unlabelled", "{}");
        t.peer.delete("pods", "bare?grace=0");
        revoked.join().unwrap().says(1, "hold volumes and are kept");
    });
    for plural in ["pods", "replicasets", "secrets", "services", "endpointslices", "rolebindings"] {
        until(|| t.peer.names(plural, ""), Vec::is_empty);
    }
    assert!(t.peer.names("configmaps", "spillway.dev/home").is_empty());
    assert_eq!(t.peer.names("persistentvolumeclaims", ""), ["data"]);
    spillway(&format!("accounts {} --kubeconfig @peer", t.name)).says(0, "revoked");
}

#[test]
fn a_notice_ends_at_its_deadline() {
    let t = guest("");
    t.offload("strategy: Manual");
    t.pod("work", IDLE, "spec: {restartPolicy: Never}");
    run_on_peer(&t, "work", "peer-1");
    // No kubelet would end the pod, which would hold up the deletion of its namespace.
    t.peer.make("PersistentVolumeClaim", "data", UNBOUND_CLAIM);
    let revoked = as_lender(&t, "--revoke --notice 3s");
    revoked.says(1, "Home has until");
    revoked.says(1, "the account is revoked");
    assert!(t.peer.get("pods", "work")["metadata"]["deletionTimestamp"].is_string());
}

#[test]
fn terms_that_could_put_code_into_a_command_are_not_used() {
    let t = guest("");
    let namespace = format!("spillway-account-{}", t.name);
    let mut terms = yaml(text(&t.peer.get("namespaces", &namespace)["metadata"]["annotations"]["spillway.dev/terms"]));
    terms["account"] = "a; echo from-the-peer".into();
    let patch = json!({"metadata": {"annotations": {"spillway.dev/terms": terms.to_string()}}});
    t.peer.patch("namespaces", &namespace, &patch.to_string());
    assert_contains(&t.reason("Ready", "PeerUnhealthy"), "invalid account");
    assert!(!t.home.get("foreignclusters", &t.name).to_string().contains("from-the-peer"));
    as_lender(&t, "").ok();
    t.reason("Ready", "Ready");
}
