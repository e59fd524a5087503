//! Two replicas.

use std::time::Instant;

use crate::harness::*;

fn holder(system: &Api, peer: &str) -> String {
    text(&system.get("leases", &format!("spillway-peer-{peer}"))["spec"]["holderIdentity"]).to_owned()
}

#[test]
fn replicas_divide_the_peers_and_take_over_before_any_node_notices() {
    let t = Case::with_own_peer(Site::Peer, "");
    let system = t.home.within("spillway-system");
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    let ready_since = |object: &Value| condition(object, "Ready")["lastTransitionTime"].clone();
    let (pod, node) = (t.home.ready("app"), t.home.get("nodes", &t.node()));
    let await_division = || {
        let holders =
            || t.home.names("foreignclusters", "").iter().map(|peer| holder(&system, peer)).collect::<Vec<_>>();
        until(
            || (system.names("pods", "app.kubernetes.io/component=operator"), holders()),
            |(replicas, holders)| replicas.len() == 2 && replicas.iter().all(|replica| holders.contains(replica)),
        );
    };
    await_division();

    let served_by_another = |old: &str, what: &str, since| {
        until(
            || (system.get("pods", &holder(&system, &t.name)), t.home.get("nodes", &t.node())),
            |(new, node)| {
                ![old, ""].contains(&name_of(new))
                    && new["status"]["podIP"] == node["status"]["addresses"][0]["address"]
            },
        );
        report(what, since);
        t.home.sees("app", "hostname", "app");
    };
    let stopped = holder(&system, &t.name);
    system.delete("pods", &stopped);
    served_by_another(&stopped, "after a stop", Instant::now());
    system.gone("pods", &stopped);
    system.wait("deployments", "spillway", |deployment| deployment["status"]["readyReplicas"] == 2);
    await_division();
    t.home.sees("app", "hostname", "app");

    // Frozen, not killed: to the other replica that is the same, and this one must not write when it thaws.
    let frozen = system.get("pods", &holder(&system, &t.name));
    let container = text(&first_container(&frozen)["containerID"]).trim_start_matches("containerd://");
    let signal = |name: &str| {
        run(
            tool(&project_file("tests/lab/lab"))
                .args(["in", "home-1", "ctr", "-n", "k8s.io", "tasks", "kill", "-s", name, container]),
            "",
        )
    };
    // Were it to go on serving, it would put its own address back on the node.
    let its_writes = || {
        let by_frozen =
            |write: &&Value| write["user"]["extra"]["authentication.kubernetes.io/pod-name"][0] == name_of(&frozen);
        let lease = format!("spillway-peer-{}", t.name);
        let (node, lease) = (("nodes", t.node()), ("leases", lease));
        let about = |write: &Value, (plural, name): &(&str, String)| {
            write["objectRef"]["resource"] == *plural && write["objectRef"]["name"] == *name
        };
        let writes = operator_writes();
        let writes = writes.iter().filter(by_frozen);
        writes
            .filter_map(|write| {
                if about(write, &node) {
                    Some("node")
                } else {
                    (about(write, &lease) && write["responseStatus"]["code"] == 200).then_some("lease")
                }
            })
            .collect::<Vec<_>>()
    };
    signal("SIGSTOP").ok();
    served_by_another(name_of(&frozen), "after a freeze", Instant::now());
    let before = its_writes();
    assert!(before.contains(&"node"), "the audit log does not show this replica");
    signal("SIGCONT");
    until(
        || {
            run(&mut system.command(&["logs", name_of(&frozen)]), "").out
                + &system.get("pods", name_of(&frozen))["status"].to_string()
        },
        |seen| seen.contains("lost the Lease") || seen.contains("terminated"),
    );
    t.home.sees("app", "hostname", "app");
    assert_ne!(its_writes().get(before.len()), Some(&"node"), "it wrote before it had the Lease again");
    assert_eq!(
        (ready_since(&t.home.get("nodes", &t.node())), ready_since(&t.home.get("pods", "app"))),
        (ready_since(&node), ready_since(&pod))
    );
}

#[test]
fn an_upgrade_under_load_restarts_no_pod() {
    let t = Case::plain(Site::Unstated);
    t.offload("{strategy: Remote, outageToleranceSeconds: 3600}");
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 2");
    t.home.replicas("web", 2);
    let before: Vec<_> = t.peer.replicas("web", 2).iter().map(|pod| first_container(pod).clone()).collect();
    t.workload(
        "Job",
        "load",
        t.template("load", "true", "spec: {restartPolicy: Never}"),
        "{completions: 8, parallelism: 2, backoffLimit: 0}",
    );
    helm_upgrade(&["podAnnotations.rolled=again"]);
    t.home.wait("jobs", "load", |job| holds(job, "Complete"));
    assert!(
        t.peer.replicas("web", 2).iter().map(first_container).eq(&before) && t.peer.list("pods", "app=load").len() == 8
    );
    let tolerations = &t.home.replicas("web", 2)[0]["spec"]["tolerations"];
    assert_eq!(items(tolerations).iter().filter(|toleration| toleration["tolerationSeconds"] == 3600).count(), 2);
}
