//! Whole jobs in the best place.

use crate::harness::*;

pub fn group(t: &Case, name: &str, size: u32, patch: &str, spec: &str) {
    let member = format!(
        "{{metadata: {{labels: {{spillway.dev/group: {name}}}, annotations: {{spillway.dev/group-size: '{size}'}}}}, spec: {{restartPolicy: Never}}}}"
    );
    let template = merged(t.template(name, IDLE, &format!("{{{patch}}}")), &yaml(&member));
    t.workload(
        "Job",
        name,
        template,
        &format!("{{completions: {size}, parallelism: {size}, backoffLimit: 0, {spec}}}"),
    );
}

/// Two peers that are each one node of the lab's, and a namespace that uses both. The second has the higher priority.
pub struct TwoPeers {
    pub t: Case,
    pub other: Case,
    pub dear: String,
    pub cheap: String,
}

impl TwoPeers {
    pub fn new(offloading: &str) -> Self {
        let [t, other] = [(); 2].map(|()| Case::with_own_peer(Site::Unstated, ""));
        for (case, node, priority) in [(&t, "peer-1", 1), (&other, "peer-2", 9)] {
            let pool = format!("{{name: all, nodeSelector: {{kubernetes.io/hostname: {node}}}}}");
            case.configure(&format!("{{priority: {priority}, capacity: {{max: {{pods: 0}}}}, pools: [{pool}]}}"));
        }
        let both = format!(
            "matchLabels: null, matchExpressions: [{{key: spillway.dev/peer, operator: In, values: [{}, {}]}}]",
            t.name, other.name
        );
        t.offload(&format!(
            "{{peerSelector: {{{both}}}, foreignNames: {{{0}: {0}-abroad}}, {offloading}}}",
            other.name
        ));
        Self { dear: format!("{}.all", t.node()), cheap: format!("{}.all", other.node()), t, other }
    }

    /// Waits until both virtual nodes show their devices, so that neither wins by being first.
    pub fn stock(&self, home: u32, dear: u32, cheap: u32) {
        let resource = self.t.stock(&[("home-1", home), ("peer-1", dear), ("peer-2", cheap)]);
        for (node, amount) in [(&self.dear, dear), (&self.cheap, cheap)] {
            self.t.home.wait("nodes", node, |node| node["status"]["allocatable"][&resource] == *amount.to_string());
        }
    }
}

#[test]
fn a_group_holds_nothing_until_one_site_fits_it_whole() {
    let peers @ TwoPeers { t, dear, cheap, .. } = &TwoPeers::new("");
    peers.stock(2, 2, 2);
    group(t, "train", 3, &t.wanting(1), "");
    let said = t.explains("train", "No site has room for all 3 members of group train");
    for site in ["home", dear, cheap] {
        assert_contains(
            &said,
            &format!(
                "{site}: the pod wants 1 lab.test/{}, and the most that one node has free is 0, once 2 of the 3",
                t.name
            ),
        );
    }
    let members = t.home.list("pods", "app=train");
    assert!(members.iter().all(|pod| pod["spec"]["schedulingGates"].is_array()
        && pod["metadata"]["annotations"]["spillway.dev/explain"].is_null()));
    t.home.event(name_of(&members[0]), "NoPeerFits");
    until(
        || spillway(&format!("status -n {}", t.name)).ok(),
        |shown| shown.contains("group train, 3 waiting\n  NoPeerFits"),
    );
    group(t, "small", 1, &t.wanting(1), "");
    t.runs_on("small", &["home-1"]);
    t.pod("zero", IDLE, "metadata: {labels: {spillway.dev/group: zero}, annotations: {spillway.dev/group-size: '0'}}");
    assert_contains(&t.home.event("zero", "InvalidGroup"), "from 1 to 10000");

    peers.stock(2, 3, 2);
    t.runs_on("train", &[dear.as_str(); 3]);
    // An Indexed Job with a subdomain is a group without saying so.
    let ranks =
        t.template("ranks", IDLE, &format!("{{{}, spec: {{restartPolicy: Never, subdomain: ranks}}}}", t.wanting(1)));
    t.workload("Job", "ranks", ranks, "{completions: 2, parallelism: 2, completionMode: Indexed}");
    t.runs_on("ranks", &[cheap.as_str(); 2]);

    let series = |name: &str| format!(r#"{name}{{namespace="{0}",peer="{0}",resource="lab.test/{0}"}}"#, t.name);
    until_eq(|| operator_metric(&series("spillway_requests")), 3.0);
    until(|| operator_metric(&series("spillway_resource_seconds_total")), |seconds| *seconds > 0.0);
    let status = yaml(&spillway(&format!("status {0} -n {0} -o json", t.name)).ok());
    assert_eq!(status["usage"][0]["requests"][format!("lab.test/{}", t.name)], "3");
}

#[test]
fn the_cheap_peer_fills_first_and_empties_last_and_pods_come_home() {
    let peers @ TwoPeers { t, dear, cheap, .. } = &TwoPeers::new("");
    peers.stock(0, 4, 2);
    t.workload("Deployment", "web", t.template("web", IDLE, &t.wanting(1)), "replicas: 3");
    t.runs_on("web", &[cheap, cheap, dear]);
    t.home.patch("deployments", "web", "spec: {replicas: 2}");
    t.runs_on("web", &[cheap, cheap]);
    t.home.patch("namespaceoffloadings", "offloading", "spec: {returnHome: {afterSeconds: 1}}");
    peers.stock(2, 4, 2);
    t.runs_on("web", &["home-1", "home-1"]);
}

#[test]
fn urgent_work_spills_while_there_is_room_and_then_preempts_on_the_peer() {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    t.borrow(&t.home, "PriorityClass", "priorityclasses", &t.name, "value: 1000");
    let urgent = |count| format!("{{{}, spec: {{priorityClassName: {}}}}}", t.wanting(count), t.name);
    t.stock(&[("home-1", 1), ("peer-1", 2), ("peer-2", 1)]);
    for (name, count, node) in [("near", 1, "home-1"), ("far", 2, "spillway-peer")] {
        t.pod(name, IDLE, &t.wanting(count));
        t.runs_on(name, &[node]);
    }
    until(|| t.try_pod("first", IDLE, &urgent(1)), Result::is_ok).unwrap();
    t.runs_on("first", &["spillway-peer"]);
    t.pod("second", IDLE, &urgent(2));
    t.runs_on("second", &["spillway-peer"]);
    assert_contains(&t.home.event("far", "Preempted"), "second");
    assert_eq!(t.home.names("pods", ""), ["first", "near", "second"]);
}

#[test]
fn a_group_leaves_a_cloud_that_is_out_of_stock_and_spends_no_retry() {
    let peers @ TwoPeers { t, other, dear, cheap } = &TwoPeers::new("");
    peers.stock(0, 2, 1);
    let promise = format!("autoscaling: {{nodeCapacity: {{cpu: 8, lab.test/{}: 4}}, maxNodes: 2}}", t.name);
    other.configure(&format!("pools: [{{name: all, nodeSelector: {{kubernetes.io/hostname: peer-2}}, {promise}}}]"));
    t.home.wait("nodes", cheap, |node| node["status"]["allocatable"][format!("lab.test/{}", t.name)] == "5");
    t.pod("huge", IDLE, &t.wanting(5));
    t.explains("huge", "the most that one node has free is 4");
    group(t, "train", 2, &t.wanting(1), "");
    let cloud = t.peer.within(&format!("{}-abroad", other.name));
    let is_stuck = |pod: &Value| condition(pod, "PodScheduled")["reason"] == "Unschedulable";
    let stuck = until(|| cloud.list("pods", "app=train").into_iter().find(is_stuck), Option::is_some).unwrap();
    assert!(t.home.list("pods", "app=train").iter().all(|pod| pod["spec"]["schedulingGates"].is_array()));
    // The operator drops an Event about a pod that it has not seen yet. An autoscaler repeats its own, but this comes once.
    t.explains("train", "has no room for");
    let about = json!({"apiVersion": "v1", "kind": "Pod", "namespace": cloud.namespace, "name": name_of(&stuck), "uid": uid_of(&stuck)});
    cloud.make(
        "Event",
        "no",
        &format!("{{involvedObject: {about}, reason: NotTriggerScaleUp, source: {{component: cluster-autoscaler}}}}"),
    );
    t.runs_on("train", &[dear.as_str(); 2]);
    assert_eq!(t.home.get("jobs", "train")["status"]["failed"], Value::Null);
    until_eq(|| cloud.names("pods", ""), [""; 0]);
}

#[test]
fn a_pool_at_zero_attracts_its_pods_and_no_canary() {
    let t = Case::with_own_peer(Site::Unstated, "");
    let pool =
        "{name: new, nodeSelector: {pool: new}, autoscaling: {nodeCapacity: {cpu: 64, memory: 1Ti}, maxNodes: 1}}";
    t.configure(&format!("pools: [{pool}]"));
    t.offload("{}");
    let system = t.peer.get("nodes", "peer-1")["metadata"]["labels"]["kubernetes.io/arch"].take();
    t.pod("large", IDLE, &format!("{{main: {{resources: {{requests: {{cpu: 32}}}}}}, spec: {{nodeSelector: {{kubernetes.io/arch: {system}, kubernetes.io/os: linux}}}}}}"));
    assert_eq!(t.peer.exists("pods", "large")["spec"]["nodeSelector"]["pool"], "new");
    t.configure(&format!("pools: [{pool}, {{name: real, nodeSelector: {{kubernetes.io/os: linux}}, node: {{taints: [{{key: a, effect: PreferNoSchedule}}]}}}}]"));
    t.home.wait("nodes", &t.node(), |node| node["metadata"]["annotations"]["spillway.dev/no-real-room"] == "true");
    spillway(&format!("doctor {}", t.name)).says(0, "canary pod: It runs on the peer");
}

#[test]
fn a_namespaces_limits_hold_also_for_pods_that_place_themselves() {
    let mut t = Case::plain(Site::Unstated);
    let resource = t.stock(&[("peer-1", 8)]);
    t.offload(&format!("{{limits: {{peer: {{{resource}: 2}}}}, podSelector: {{matchLabels: {{app: web}}}}}}"));
    t.workload("Deployment", "web", t.template("web", IDLE, &t.wanting(1)), "replicas: 3");
    t.runs_on("web", &["", "spillway-peer", "spillway-peer"]);
    t.pod("other", IDLE, &t.wanting(1));
    assert_contains(&t.home.event("other", "StaysHome"), "podSelector");
    t.site = Site::Peer;
    t.pod("own", IDLE, &t.wanting(1));
    assert_contains(&t.home.event("own", "LimitReached"), "limits leave 0");
    t.home.delete("deployments", "web");
    t.home.ready("own");
}

#[test]
fn a_group_stays_unbound_while_the_peers_queue_and_scheduler_have_it() {
    let t = Case::with_own_peer(Site::Unstated, "");
    t.configure("{queue: {name: guests}, schedulerName: theirs}");
    t.offload("strategy: Remote");
    group(&t, "train", 2, "metadata: {labels: {kueue.x-k8s.io/queue-name: ours}}", "");
    let held = until(|| t.peer.list("pods", ""), |pods| pods.len() == 2);
    assert!(t.home.list("pods", "").iter().all(|pod| pod["spec"]["schedulingGates"].is_array()));
    for pod in &held {
        let (labels, size) =
            (&pod["metadata"]["labels"], &pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"]);
        assert_eq!(
            [&pod["spec"]["schedulerName"], &labels["kueue.x-k8s.io/queue-name"], size],
            ["theirs", "guests", "2"]
        );
        assert_eq!(
            labels["kueue.x-k8s.io/pod-group-name"],
            held[0]["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"]
        );
    }
}
