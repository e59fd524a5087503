//! StatefulSets and storage.

use crate::harness::*;
use crate::jobs::TwoPeers;

const MOUNT: &str = "main: {volumeMounts: [{name: data, mountPath: /data}]}";

fn with_claim(claim: &str) -> String {
    format!("{{{MOUNT}, spec: {{volumes: [{{name: data, persistentVolumeClaim: {{claimName: {claim}}}}}]}}}}")
}

parity! {
    fn members_find_each_other_and_roll_in_order(t) {
        t.service("db", "{clusterIP: None, publishNotReadyAddresses: true}");
        t.home_pod("client", "client");
        let probe = "main: {readinessProbe: {exec: {command: [sh, -c, '[ -e /tmp/up ] || [ $ROLLED$HOSTNAME != db-0 ]']}, periodSeconds: 1}}";
        t.workload("StatefulSet", "db", t.template("db", SERVE, probe), "{replicas: 2, serviceName: db}");
        t.home.ready("client");
        t.home.fetches("client", "db-0.db:8080", "db-0");
        assert!(t.home.get("pods", "db-1").is_null(), "db-1 did not wait for db-0");
        t.home.sh("db-0", "touch /tmp/up");
        t.home.replicas("db", 2);
        let domain = format!("db.{}.svc.cluster.local", t.name);
        assert_eq!(t.home.sh("db-1", "hostname -f"), format!("db-1.{domain}"));
        t.home.fetches("db-1", "db-0.db:8080", "db-0");
        t.home.fetches("client", &format!("db-1.{domain}:8080"), "db-1");

        t.home.kubectl(&["set", "env", "statefulset/db", "ROLLED=yes"]);
        t.home.kubectl(&["rollout", "status", "statefulset/db", "--timeout=120s"]);
        let [first, second] = ["db-0", "db-1"].map(|name| t.home.get("pods", name));
        assert!(text(&first["metadata"]["creationTimestamp"]) >= text(&condition(&second, "Ready")["lastTransitionTime"]));
    }

    fn a_member_keeps_its_data(t) {
        t.disks(2);
        let ephemeral = format!("{{{MOUNT}, spec: {{volumes: [{{name: data, ephemeral: {{volumeClaimTemplate: {{spec: {}}}}}}}]}}}}", t.claim_spec());
        t.pod("scratch", IDLE, &ephemeral);
        let spec = format!("{{replicas: 1, serviceName: db, volumeClaimTemplates: [{{metadata: {{name: data}}, spec: {}}}]}}", t.claim_spec());
        t.workload("StatefulSet", "db", t.template("db", &format!("echo start >>/data/log; {IDLE}"), MOUNT), &spec);
        let first = t.home.ready("db-0");
        t.home.sees("db-0", "cat /data/log", "start");
        t.home.delete("pods", "db-0");
        t.home.wait("pods", "db-0", |pod| uid_of(pod) != uid_of(&first) && holds(pod, "Ready"));
        t.home.sees("db-0", "cat /data/log", "start\nstart");
        t.home.ready("scratch");
    }
}

/// A StatefulSet whose copies keep signing their volume, also for this many seconds after they are told to stop.
pub fn signing_member(t: &Case, seconds: u32) {
    t.disks(1);
    let script = &format!(
        "me=$(cat /proc/sys/kernel/random/uuid); left=-1; trap left={} TERM; while [ $((left -= 1)) != 0 ]; do echo $me >>/data/log; sleep 0.2; done",
        5 * seconds
    );
    let spec = format!(
        "{{replicas: 1, serviceName: db, volumeClaimTemplates: [{{metadata: {{name: data}}, spec: {}}}]}}",
        t.claim_spec()
    );
    t.workload(
        "StatefulSet",
        "db",
        t.template("db", script, &format!("{{{MOUNT}, spec: {{terminationGracePeriodSeconds: 20}}}}")),
        &spec,
    );
}

#[test]
fn a_member_never_runs_twice_on_the_peer() {
    let t = Case::new();
    signing_member(&t, 4);
    let foreign = || {
        name_of(&until(|| t.peer.replicas("db", 1).remove(0), |pod| pod["metadata"]["ownerReferences"].is_array()))
            .to_owned()
    };
    let faults: [&dyn Fn(); 4] = [
        &|| t.peer.evict(&foreign()),
        &|| t.home.delete("pods", "db-0?grace=0"),
        &|| t.home.delete("pods", "db-0"),
        &|| t.peer.delete("pods", &format!("{}?grace=0", foreign())),
    ];
    for (round, fault) in faults.into_iter().enumerate() {
        t.home.sees("db-0", "sort -u /data/log | wc -l", &(round + 1).to_string());
        fault();
    }
    t.home.sees("db-0", "sort -u /data/log | wc -l", "5");
    assert_eq!(t.home.sh("db-0", "uniq /data/log | wc -l"), "5", "two copies took turns writing");
}

#[test]
fn a_peer_that_refuses_a_member_keeps_nothing_of_its_claim() {
    let peers @ TwoPeers { t, other, dear, .. } = &TwoPeers::new("");
    let cloud = t.peer.within(&format!("{}-abroad", other.name));
    cloud.make("ResourceQuota", "share", "spec: {hard: {pods: '0'}}");
    cloud.wait("resourcequotas", "share", |quota| quota["status"]["hard"].is_object());
    t.disks_on(&t.peer, 1);
    peers.stock(0, 0, 1);
    let template = t.template("db", IDLE, &merged(yaml(MOUNT), &yaml(&t.wanting(1))).to_string());
    let claims = format!("[{{metadata: {{name: data}}, spec: {}}}]", t.claim_spec());
    t.workload(
        "StatefulSet",
        "db",
        template,
        &format!("{{replicas: 1, serviceName: db, volumeClaimTemplates: {claims}}}"),
    );
    let volume = format!("pvc-{}", uid_of(&t.home.exists("persistentvolumeclaims", "data-db-0")));
    cloud.exists("persistentvolumeclaims", &volume);
    t.explains("db", "exceeded quota");
    assert!(t.home.get("persistentvolumes", &volume).is_null());

    peers.stock(0, 1, 1);
    t.runs_on("db", &[dear.as_str()]);
    let kept = t.peer.get("persistentvolumeclaims", &volume);
    assert_eq!(kept["metadata"]["annotations"]["spillway.dev/provisional"], Value::Null);
    let at_home = t.home.get("persistentvolumes", &volume);
    assert_eq!(at_home["metadata"]["annotations"]["spillway.dev/foreign-claim-uid"], uid_of(&kept));
    until_eq(|| cloud.names("persistentvolumeclaims", ""), [""; 0]);
}

#[test]
fn data_goes_only_when_its_claim_does_and_the_policy_says_so() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    t.disks(2);
    let [dropped, kept] = ["dropped", "kept"].map(|name| {
        t.home.make("PersistentVolumeClaim", name, &format!("spec: {}", t.claim_spec()));
        t.pod(name, IDLE, &with_claim(name));
        t.home.ready(name);
        text(&t.home.get("persistentvolumeclaims", name)["spec"]["volumeName"]).to_owned()
    });
    t.home.patch("persistentvolumes", &kept, "spec: {persistentVolumeReclaimPolicy: Retain}");
    spillway(&format!("unoffload {}", t.name)).says(1, &format!("claim {}/kept", t.name));
    spillway(&format!("unpeer {}", t.name)).says(1, &dropped);
    assert!(holds(&t.home.get("pods", "kept"), "Ready"));

    t.home.delete("foreignclusters", &t.name);
    assert_contains(&t.reason("Ready", "VolumesRemain"), &kept);
    for name in ["dropped", "kept"] {
        t.home.delete("persistentvolumeclaims", name);
    }
    t.home.gone("persistentvolumes", &dropped);
    t.home.wait("persistentvolumes", &kept, |volume| volume["status"]["phase"] == "Released");
    assert_eq!(t.peer.names("persistentvolumeclaims", ""), [kept.as_str()]);
    t.home.patch("persistentvolumes", &kept, "spec: {persistentVolumeReclaimPolicy: Delete}");
    t.home.gone("foreignclusters", &t.name);
    assert!(t.peer.get("namespaces", &t.name).is_null());
}

#[test]
fn a_pod_never_starts_on_an_empty_volume() {
    let t = Case::new();
    let size = "accessModes: [ReadWriteOnce], storageClassName: ''";
    t.borrow(
        &t.home,
        "PersistentVolume",
        "persistentvolumes",
        &t.name,
        &format!("spec: {{{size}, capacity: {{storage: 1Mi}}, hostPath: {{path: /run/data}}}}"),
    );
    t.home.make(
        "PersistentVolumeClaim",
        "local",
        &format!("spec: {{{size}, volumeName: {}, resources: {{requests: {{storage: 1Mi}}}}}}", t.name),
    );
    t.pod("local", IDLE, &with_claim("local"));
    assert_contains(&t.home.event("local", "DataElsewhere"), "in the home cluster");

    t.disks(1);
    t.home.make("PersistentVolumeClaim", "abroad", &format!("spec: {}", t.claim_spec()));
    t.pod("first", IDLE, &with_claim("abroad"));
    t.home.ready("first");
    t.home.delete("pods", "first");
    let foreign = t.peer.names("persistentvolumeclaims", "").remove(0);
    t.peer.delete("persistentvolumeclaims", &foreign);
    t.peer.gone("persistentvolumeclaims", &foreign);
    t.pod("second", IDLE, &with_claim("abroad"));
    assert_contains(&t.home.event("second", "ForeignVolumeLost"), &foreign);
    assert!(t.peer.list("pods", "").is_empty() && t.peer.list("persistentvolumeclaims", "").is_empty());
}
