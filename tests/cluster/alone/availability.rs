//! Two replicas.

use std::time::Instant;

use crate::harness::*;

const LEASE: &str = "spillway-leader";

fn leader(system: &Api) -> String {
    text(&system.get("leases", LEASE)["spec"]["holderIdentity"]).to_owned()
}

#[test]
fn the_standby_takes_over_before_any_node_notices() {
    let t = Case::with_own_peer(Site::Peer, "");
    let system = t.home.within("spillway-system");
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    let ready_since = |object: &Value| condition(object, "Ready")["lastTransitionTime"].clone();
    let (pod, node) = (t.home.ready("app"), t.home.get("nodes", &t.node()));
    system.wait("deployments", "spillway", |deployment| deployment["status"]["readyReplicas"] == 2);
    let served_by_another = |old: &str, what: &str, since| {
        until(
            || (system.get("pods", &leader(&system)), t.home.get("nodes", &t.node())),
            |(new, node)| {
                ![old, ""].contains(&name_of(new))
                    && new["status"]["podIP"] == node["status"]["addresses"][0]["address"]
            },
        );
        report(what, since);
        t.home.sees("app", "hostname", "app");
    };
    let stopped = leader(&system);
    system.delete("pods", &stopped);
    served_by_another(&stopped, "after a stop", Instant::now());
    system.gone("pods", &stopped);
    system.wait("deployments", "spillway", |deployment| deployment["status"]["readyReplicas"] == 2);
    t.home.sees("app", "hostname", "app");

    // Frozen, not killed: to the other replica that is the same, and this one must not write when it thaws.
    let frozen = system.get("pods", &leader(&system));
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
        let (node, lease) = (("nodes", t.node()), ("leases", LEASE.to_owned()));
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
