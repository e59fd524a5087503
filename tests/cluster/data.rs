//! Claims whose data is on several sites, and copies of volumes.

use super::jobs::TwoPeers;
use crate::harness::*;

/// A template's parts for mounting a claim at /data, and for wanting so many of the test's devices.
fn mounting(t: &Case, claim: &str, devices: u32) -> String {
    let mount = format!(
        "{{main: {{volumeMounts: [{{name: data, mountPath: /data}}]}}, spec: {{volumes: [{{name: data, persistentVolumeClaim: {{claimName: {claim}}}}}]}}}}"
    );
    merged(yaml(&mount), &yaml(&t.wanting(devices))).to_string()
}

/// Runs a script beside a claim, on the cluster itself.
fn with_claim(t: &Case, cluster: &Api, claim: &str, script: &str) -> String {
    let template = merged(t.template("shell", script, &mounting(t, claim, 0)), &yaml("spec: {restartPolicy: Never}"));
    cluster.create(merged(template, &yaml("{kind: Pod, metadata: {name: shell}}")));
    cluster.phase("shell", "Succeeded");
    let output = cluster.kubectl(&["logs", "shell"]);
    cluster.delete("pods", "shell");
    cluster.gone("pods", "shell");
    output
}

#[test]
fn a_pod_runs_at_home_or_where_its_data_is_and_that_data_outlives_the_peering() {
    let t = Case::with_own_peer(Site::Unstated, "");
    t.offload("{}");
    t.stock(&[("home-1", 1), ("peer-1", 1)]);
    t.bound_claim(&t.home, "images", &format!("spillway.dev/same-data: {}=mirror", t.name));
    t.workload(
        "StatefulSet",
        "db",
        t.template("db", IDLE, &mounting(&t, "images", 1)),
        "{replicas: 2, serviceName: db}",
    );
    t.runs_on("db", &["home-1", ""]);
    until(
        || spillway(&format!("explain -n {} db-1", t.name)).ok(),
        |said| said.contains("its claim mirror, which is to hold the data of claim images, does not exist"),
    );
    let mirror = t.bound_claim(&t.peer, "mirror", "");
    t.runs_on("db", &["home-1", &t.node()]);
    t.home.sh("db-1", "echo abroad >/data/file");
    assert_contains(
        &spillway(&format!("volume list -n {}", t.name)).ok(),
        &format!("home, {0}=mirror  db-0 (home), db-1 ({0})", t.name),
    );

    spillway(&format!("unoffload {}", t.name)).ok();
    assert_eq!((t.peer.names("pods", ""), t.peer.names("services", "")), (vec![], vec![]));
    t.offload("{}");
    t.home.sees("db-1", "cat /data/file", "abroad");
    spillway(&format!("unpeer {} --peer-kubeconfig @peer", t.name)).says(0, "stay on the peer");
    assert_eq!(t.peer.get("persistentvolumeclaims", "mirror"), mirror);
    assert_eq!(t.peer.get("namespaces", &t.name)["status"]["phase"], "Active");
    t.peer.delete("namespaces", &t.name);
}

#[test]
fn a_cache_is_empty_on_the_peer_and_goes_with_its_claim() {
    let t = Case::plain(Site::Unstated);
    t.offload("strategy: Remote");
    t.disks(1);
    t.bound_claim(&t.home, "weights", "spillway.dev/cache: 'true'");
    t.bound_claim(&t.home, "typo", "spillway.dev/same-data: mirror");
    assert_contains(&t.home.event("typo", "InvalidAnnotation"), "PEER=CLAIM");
    super::jobs::group(
        &t,
        "train",
        2,
        mounting(&t, "weights", 0).trim_start_matches('{').strip_suffix('}').unwrap(),
        "",
    );
    let members = t.runs_on("train", &["spillway-peer"; 2]);
    t.home.sh(name_of(&members[0]), "[ -z \"$(ls /data)\" ] && echo fetched >/data/file");
    assert_eq!(t.home.sh(name_of(&members[1]), "cat /data/file"), "fetched");
    t.home.delete("jobs", "train");
    t.home.delete("persistentvolumeclaims", "weights");
    until(|| t.peer.names("persistentvolumeclaims", ""), Vec::is_empty);
}

const FILL: &str = "cd /data && mkdir -p a/b && head -c 6000000 /dev/urandom >a/b/large && echo x >'odd  name-é' && ln a/b/large twin && \
    ln -s /no/where link && dd if=/dev/urandom of=sparse bs=4096 count=1 seek=99999 2>/dev/null && chown -h 1234:567 a a/b/large link && \
    chmod 4750 a/b/large && chmod 1777 a && touch -d '2001-02-03 04:05:06' twin a/b";
const DESCRIBE: &str = "cd /data && find . | sort | while read -r name; do stat -c '%N %f %u:%g %y' \"$name\"; done && \
    md5sum twin && stat -c %h twin && [ \"$(du -k sparse | cut -f1)\" -lt 99 ]";

#[test]
fn a_volume_is_copied_to_a_peer_on_to_another_and_home_again() {
    let TwoPeers { t, other, .. } = &TwoPeers::new("");
    // The lab's volumes are all on the peer's first node.
    other.configure("{pools: null, capacity: null}");
    t.disks_on(&t.peer, 2);
    t.disks_on(&t.home, 1);
    t.bound_claim(&t.home, "first", "");
    let described = with_claim(t, &t.home, "first", &format!("{FILL} && {DESCRIBE}"));
    let copy = |line: &str| spillway(&format!("volume copy -n {} {line}", t.name));
    t.pod("writer", IDLE, &mounting(t, "first", 0));
    t.home.ready("writer");
    copy(&format!("first second --to {}", t.name)).says(1, "may be written by writer");
    copy("first second --to nowhere").says(1, "not offloaded to a peer nowhere");

    let mut interrupted = tool("spillway");
    let interrupted = Background::start(interrupted.args([
        "volume",
        "copy",
        "-n",
        &t.name,
        "first",
        "second",
        "--to",
        &t.name,
        "--allow-writers",
    ]));
    t.peer.exists("persistentvolumeclaims", "second");
    drop(interrupted);
    assert_contains(&spillway(&format!("volume list -n {}", t.name)).ok(), &format!("{} (unfinished)", t.name));
    copy("second third --to home").says(1, "not finished");
    t.home.delete("pods", "writer");
    t.home.gone("pods", "writer");
    copy(&format!("first second --to {}", t.name)).says(0, &format!("spillway.dev/same-data={}=second", t.name));
    spillway(&format!("status -n {}", t.name)).says(0, &format!("Only {0} has the data of claim {0}/second", t.name));
    copy(&format!("second third --to {}", other.name)).says(0, "verified");
    copy("third fourth --to home").says(0, "verified");
    copy("first fourth --to home").says(1, "Choose another name");
    assert_eq!(
        [with_claim(t, &t.home, "fourth", DESCRIBE), with_claim(t, &t.home, "first", DESCRIBE)],
        [described.as_str(); 2]
    );
    assert_eq!(t.home.names("pods", ""), [""; 0]);
}

#[test]
fn the_example_job_resumes_on_the_peer_from_its_copied_checkpoint() {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    t.disks_on(&t.home, 1);
    t.disks_on(&t.peer, 1);
    let resource = t.stock(&[("home-1", 1), ("peer-1", 1)]);
    let example = std::fs::read_to_string(project_file("examples/checkpoint/checkpoint.yaml")).unwrap();
    run(&mut t.home.command(&["apply", "-f", "-"]), &example.replace("nvidia.com/gpu", &resource)).ok();
    let first = t.runs_on("train", &["home-1"]).remove(0);
    t.home.sees(name_of(&first), "[ \"$(cat /state/step)\" -gt 1 ] && echo on", "on");
    t.stock(&[("home-1", 0)]);
    t.home.evict(name_of(&first));
    t.home.gone("pods", name_of(&first));
    t.explains("train", "persistentVolumeClaim state is in the home cluster");
    spillway(&format!("volume copy -n {} state state-abroad --to peer", t.name)).ok();
    t.home.kubectl(&["annotate", "pvc", "state", "spillway.dev/same-data=peer=state-abroad"]);
    let second = t.runs_on("train", &["spillway-peer"]).remove(0);
    let log = until(|| t.home.kubectl(&["logs", name_of(&second)]), |log| !log.is_empty());
    assert!(
        log.lines().next().unwrap().strip_prefix("starting at step ").unwrap().parse::<u32>().unwrap() > 1,
        "{log}"
    );
    assert_eq!(t.home.get("jobs", "train")["status"]["failed"], Value::Null);
}
