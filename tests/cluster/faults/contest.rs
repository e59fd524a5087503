//! A group that is reserved, preempted, reserved again, and then restarted at home when its peer shrinks.

use super::witness::Witness;
use crate::harness::*;

/// Passes only if the run ends exactly as one without faults does.
pub fn run(t: &Case, witness: &Witness) {
    if t.home.get("priorityclasses", &t.name).is_null() {
        t.borrow(&t.home, "PriorityClass", "priorityclasses", &t.name, "value: 1000");
        t.home.patch("namespaceoffloadings", "offloading", "spec: {groups: {recoverAfterSeconds: 1}}");
    }
    let node = t.node();
    t.stock(&[("home-1", 0), ("peer-1", 2)]);
    // The webhook is down with the installed operator, so the members bring its gate themselves.
    let anywhere = "restartPolicy: Never, nodeSelector: null, tolerations: null, terminationGracePeriodSeconds: 1";
    let member = format!(
        "{{{}, metadata: {{labels: {{spillway.dev/group: ranks}}, annotations: {{spillway.dev/group-size: '2'}}}}, \
        spec: {{{anywhere}, schedulingGates: [{{name: spillway.dev/overflow}}]}}}}",
        t.wanting(1)
    );
    t.workload("Job", "ranks", t.template("ranks", IDLE, &member), "{backoffLimit: 1, completions: 2, parallelism: 2}");
    t.runs_on("ranks", &[node.as_str(); 2]);

    let urgent = format!("{{{}, spec: {{{anywhere}, priorityClassName: {}}}}}", t.wanting(1), t.name);
    until(|| t.try_pod("urgent", IDLE, &urgent), Result::is_ok).unwrap();
    t.runs_on("urgent", &[&node]);
    t.runs_on("ranks", &[""; 2]);
    t.home.delete("pods", "urgent");
    let members = t.runs_on("ranks", &[node.as_str(); 2]);
    assert_eq!(t.home.get("jobs", "ranks")["status"]["failed"], Value::Null);

    let resource = t.stock(&[("home-1", 2), ("peer-1", 1)]);
    t.home.wait("nodes", &node, |node| node["status"]["allocatable"][&resource] == "1");
    // The member is taken from its Job first, since the Job would wait 10 s before it replaced a failure.
    t.home.patch("pods", name_of(&members[0]), "metadata: {finalizers: null}");
    t.home.delete("pods", name_of(&members[0]));
    t.runs_on("ranks", &["home-1"; 2]);
    assert_eq!(t.home.get("jobs", "ranks")["status"]["failed"], Value::Null);

    t.home.delete("jobs", "ranks");
    for plural in ["pods", "groupplacements"] {
        until(|| t.home.names(plural, ""), Vec::is_empty);
    }
    until(|| t.peer.names("pods", ""), Vec::is_empty);
    until(|| t.peer.names("configmaps", ""), |names| names.iter().all(|name| !name.starts_with("spillway-hold")));
    let mut testimony = witness.testimony.lock();
    assert_eq!(testimony.take_starts(), ["ranks: 4", "urgent: 1"]);
    assert!(testimony.violations.is_empty(), "{:?}", testimony.violations);
}
