//! Where pods end up in small worlds.

use serde_json::json;

use super::change::Change;
use super::decide;
use super::world::{GPU, World, member, nodes, told};
use crate::devices::plan::tests::claim;
use crate::fixtures::{text, yaml};
use crate::model::claim::DataSite;
use crate::model::pod::offer::DELETION_COST;
use crate::ties::plan::Certainty::{Certain, Pending, Precaution};

/// Each peer's spec, and the GPUs of its real nodes.
pub type Peers<'a> = &'a [(&'a str, &'a [u32])];

/// Makes a pod's YAML from its name.
type PodNaming<'a> = &'a dyn Fn(&str) -> String;

pub const REMOTE: &str = "strategy: Remote";
pub const REPLICA: &str = "metadata: {ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: r, uid: r, controller: true}]}, spec: {restartPolicy: Always}";
pub const URGENT: &str = "spec: {priority: 9}";
const ASKED: &str = "metadata: {annotations: {spillway.dev/explain: '?'}}";
pub const POOLS: &str = "pools: [{name: x, nodeSelector: {kubernetes.io/hostname: a1}}]";
const PROMISE: &str = "autoscaling: {nodeCapacity: {cpu: 8, a.test/gpu: 4}, maxNodes: 3}";

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in {text:?}");
}

#[test]
fn the_order_is_preference_priority_real_room_and_then_fit() {
    let prefers_b = "spec: {affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: spillway.dev/peer, operator: In, values: [b]}]}}]}}}";
    let (promise_first, pool_first) =
        (format!("{PROMISE}, priority: 1"), POOLS.replace("name: x", "name: x, priority: 5"));
    let cases: [(Peers, u32, &str, &str); 10] = [
        (&[("priority: 9", &[8]), ("", &[8])], 1, prefers_b, "b0 b0 b0"),
        (&[("", &[8]), ("priority: 1", &[2])], 1, "", "b0 b0 a0"),
        (&[(&pool_first, &[8, 1]), ("priority: 1", &[1])], 1, "", "a1 b0 a0"),
        (&[(PROMISE, &[0]), ("", &[4])], 2, "", "b0 b0 spillway-a"),
        (&[(&promise_first, &[0]), ("", &[8])], 4, "", "spillway-a spillway-a b0"),
        (&[("", &[8, 3]), ("", &[2, 8])], 2, "", "b0 a1 a0"),
        (&[("", &[1, 0]), ("", &[1, 1, 1])], 0, "", "a1 a1 a1"),
        (&[("", &[0]), ("", &[0, 0])], 0, "", "b0 b1 b0"),
        (&[(POOLS, &[0, 0])], 0, "", "a0 a0 a0"),
        (&[("capacity: {max: {a.test/gpu: 2}}", &[8])], 1, "", "a0 a0 -"),
    ];
    for (peers, gpus, patch, expected) in cases {
        let mut world = World::new(REMOTE, &[8], peers);
        world.add_many("p", 3, gpus, patch);
        world.settle();
        assert_eq!(world.places(), expected, "{peers:?}");
    }
}

#[test]
fn each_wait_has_its_reason_with_figures() {
    let limits = "limits: {a: {a.test/gpu: 2}}";
    for (offloading, peer, gpus, patch, words) in [
        (
            "",
            "",
            5,
            "",
            "home: the pod wants 5 a.test/gpu, and the most that one node has free is 0; spillway-a: the pod wants 5 a.test/gpu, and the most that one node has free is 4.",
        ),
        ("", PROMISE, 6, "", "the most that one node has free is 4"),
        ("", "capacity: {fixed: {cpu: 9, a.test/gpu: 6}}", 7, "", "wants 7 a.test/gpu, and 6 is left of its capacity"),
        (limits, "", 3, "", "wants 3 a.test/gpu, and the namespace's limits leave 2"),
        ("", "", 1, "spec: {nodeSelector: {disk: none}}", "does not match the pod's node selector"),
        ("peerSelector: {matchLabels: {a: typo}}", "", 1, "", "a: The peerSelector of namespace shop"),
        (
            "",
            "",
            1,
            "spec: {volumes: [{name: v, hostPath: {path: /}}]}",
            "StaysHome: This pod cannot run on a peer: spec.volumes[v].hostPath",
        ),
        (
            "",
            "",
            1,
            "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: local}}]}",
            "StaysHome: This pod cannot run on a peer: the data of persistentVolumeClaim local",
        ),
        ("", "", 1, "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: none}}]}", "ClaimMissing"),
        (
            "podSelector: {matchLabels: {role: executor}}",
            "",
            1,
            "",
            "StaysHome: This pod is not offered to peers. The podSelector",
        ),
        ("overflowAfterSeconds: 60", "", 1, "", "OverflowDelayed"),
        (REMOTE, "", 1, "spec: {schedulingGates: [{name: theirs}]}", "the scheduling gate theirs"),
    ] {
        let mut world = World::new(offloading, &[0], &[(peer, &[4, 4])]);
        world.add_claim("local", DataSite::Home, "");
        world.add("p", gpus, patch);
        assert_says(&told(&world.settle(), "p"), words);
        assert!(matches!(&*world.places(), "-" | "gated"), "{words}");
    }
}

#[test]
fn a_pod_of_a_namespace_that_is_not_offloaded_hears_what_would_fit() {
    let mut world = World::new("", &[0], &[("", &[1])]);
    world.offloading = None;
    world.add("p", 1, ASKED);
    let said = told(&world.settle(), "p");
    assert!(said.starts_with("NamespaceNotOffloaded") && said.ends_with("spillway-a: has room."), "{said}");
    assert_eq!(world.places(), "-");
}

#[test]
fn home_gets_its_time_first() {
    let mut world = World::new("overflowAfterSeconds: 60", &[0], &[("", &[4])]);
    world.add("p", 1, "");
    world.add_many("g", 2, 1, &member("g", 2));
    assert_eq!(world.after(60).wake_at, Some(crate::fixtures::at(1061)));
    assert_eq!(world.places(), "gated gated -");
    world.after(1);
    assert_eq!(world.places(), "a0 a0 a0");
}

const P_BY_HOST: &str = "topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: p}}";

fn affinity(kind: &str, more: &str) -> String {
    format!(
        "spec: {{affinity: {{{kind}: {{requiredDuringSchedulingIgnoredDuringExecution: [{{{P_BY_HOST}{more}}}]}}}}}}"
    )
}

fn spread(more: &str) -> String {
    format!(
        "spec: {{topologySpreadConstraints: [{{{P_BY_HOST}, maxSkew: 1, whenUnsatisfiable: DoNotSchedule{more}}}]}}"
    )
}

#[test]
fn rules_about_hosts_count_the_real_nodes() {
    let zones = "topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule";
    for (prefix, patch, expected, is_bound_by_us) in [
        ("p", String::new(), [1, 3, 3], false),
        ("p", affinity("podAntiAffinity", ""), [1, 1, 1], false),
        ("p", affinity("podAntiAffinity", ", namespaces: [other]"), [1, 3, 3], false),
        ("p", affinity("podAffinity", ""), [1, 0, 0], true),
        ("q", affinity("podAffinity", ""), [0, 0, 0], false),
        ("p", spread(""), [1, 2, 2], true),
        ("p", spread(", minDomains: 5"), [1, 1, 1], true),
        ("q", spread(""), [1, 3, 3], true),
        ("p", spread(&format!("}}, {{{zones}")), [0, 0, 0], false),
        ("p", spread("").replace("spec: {", "spec: {schedulerName: gang, "), [0, 0, 0], false),
        ("p", "spec: {nodeSelector: {kubernetes.io/hostname: spillway-a}}".to_owned(), [0, 0, 0], false),
    ] {
        let mut world = World::new(REMOTE, &[], &[("", &[1, 3, 3])]);
        let replica =
            if patch.is_empty() { "spec: {}" } else { &patch }.replacen("spec: {", "spec: {restartPolicy: Always, ", 1);
        world.add_many(prefix, 9, 1, &replica);
        world.settle();
        assert_eq!(["a0", "a1", "a2"].map(|host| world.load(host).get(GPU) / 1000), expected, "{prefix} {patch}");
        assert_eq!(world.pods[&format!("{prefix}0")].to_string().contains("bind"), is_bound_by_us, "{patch}");
    }
}

#[test]
fn a_residents_rule_a_cordoned_domain_and_company_at_home_all_count() {
    let mut world = World::new(REMOTE, &[], &[("", &[2, 3])]);
    world.add("d", 1, &affinity("podAntiAffinity", ""));
    world.settle();
    world.add("p", 1, "");
    world.settle();
    assert_eq!(world.places(), "a0 a1");

    let mut world = World::new(REMOTE, &[], &[("", &[3, 3])]);
    std::sync::Arc::make_mut(&mut world.peers[0].1[0]).schedulable = false;
    world.add_many("p", 2, 1, &spread(""));
    world.settle();
    assert_eq!(world.places(), "a1 -");

    let mut world = World::new("", &[1], &[("", &[3])]);
    world.add_many("p", 2, 1, &affinity("podAffinity", ""));
    assert_says(&told(&world.settle(), "p1"), "must share a host with run elsewhere");
}

#[test]
fn a_pod_whose_data_is_on_a_peer_goes_only_there_whatever_its_spread() {
    let mut world = World::new("", &[0], &[("priority: 9", &[1]), ("", &[1])]);
    world.add_claim("c", DataSite::Peer("b".to_owned()), "");
    std::sync::Arc::make_mut(&mut world.peers[1].1[0]).labels.insert("zone".to_owned(), "x".to_owned());
    let zones = spread("").replace("kubernetes.io/hostname", "zone");
    world.add(
        "p",
        1,
        &zones.replace("spec: {", "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: c}}], "),
    );
    world.add("q", 1, &zones);
    assert_says(&told(&world.settle(), "q"), "spillway-a: its nodes lack the label zone");
    assert_eq!(world.places(), "b0 -");
}

#[test]
fn an_offer_keeps_the_pods_own_constraints() {
    let mut world = World::new(REMOTE, &[], &[("", &[1])]);
    world.add("p", 1, "spec: {nodeSelector: {spillway.dev/peer: a}, tolerations: [{key: own}]}");
    world.settle();
    let offer = "{key: spillway.dev/virtual-node, operator: Equal, value: spillway-a, effect: NoSchedule}";
    let spec = &world.pods["p"]["spec"];
    assert_eq!(
        json!([spec["schedulingGates"], spec["nodeSelector"], spec["tolerations"]]),
        yaml(&format!("[null, {{spillway.dev/peer: a, spillway.dev/virtual-node: 'true'}}, [{{key: own}}, {offer}]]"))
    );
}

#[test]
fn a_binding_that_a_restart_lost_is_made_again() {
    let mut world = World::new(REMOTE, &[], &[("", &[1])]);
    world.add("p", 1, &spread(""));
    world.write(1);
    world.serve();
    world.write(1);
    world.now += 2;
    assert!(matches!(decide(&world.snapshot()).batches[0].steps[0][..], [Change::Bind(_)]));
}

#[test]
fn the_dearest_place_has_the_lowest_deletion_cost_also_after_an_edit() {
    let costs = |world: &World| {
        world
            .pods
            .values()
            .map(|pod| text(&pod["metadata"]["annotations"][DELETION_COST]).to_owned())
            .collect::<Vec<_>>()
    };
    let mut world = World::new("", &[1], &[("", &[2]), ("priority: 9", &[1])]);
    world.add_many("p", 3, 1, REPLICA);
    world.add(
        "q",
        1,
        &REPLICA.replace("metadata: {", "metadata: {annotations: {controller.kubernetes.io/pod-deletion-cost: '7'}, "),
    );
    world.settle();
    assert_eq!(costs(&world), ["", "-91", "-100", "7"]);
    std::sync::Arc::make_mut(&mut world.peers[0].0).spec.priority = Some(500);
    world.settle();
    assert_eq!(costs(&world), ["", "-492", "-1", "7"]);
}

#[test]
fn urgent_work_spills_before_it_preempts_and_then_takes_the_fewest_victims() {
    let mut world = World::new("", &[1], &[("", &[2, 2, 1])]);
    world.add_many("u", 2, 1, URGENT);
    world.settle();
    assert_eq!(["u0", "u1"].map(|pod| world.pods[pod]["spec"]["tolerations"].is_array()), [false, true]);
    world.add("p0", 2, "");
    world.add("p1", 1, "");
    world.add("p2", 1, "spec: {priority: -1}");
    world.settle();
    assert_eq!(world.places(), "a0 a1 a1 home0 a2");
    world.add("v", 1, "spec: {priority: 9, preemptionPolicy: Never}");
    world.add("w", 3, URGENT);
    world.settle();
    assert_eq!(world.evicted, [""; 0]);
    world.end("v");
    world.add("x", 2, URGENT);
    world.settle();
    assert_eq!((world.places(), &*world.evicted), ("a1 a1 home0 a2 - a0".to_owned(), &["p0".to_owned()][..]));

    let mut world = World::new("preemptAtHome: true", &[1], &[("", &[1])]);
    world.add("u", 1, URGENT);
    assert_eq!(world.places(), "-");
}

#[test]
fn pods_come_home_one_at_a_time_and_back_off_if_that_does_not_help() {
    let mut world = World::new("returnHome: {afterSeconds: 30}", &[0], &[("", &[3])]);
    world.add_many("p", 2, 1, REPLICA);
    world.add("q", 1, "");
    world.settle();
    world.home = nodes("home", &[3]);
    world.settle();
    world.after(29);
    assert_eq!(world.evicted.len(), 0);
    world.after(1);
    world.after(5);
    assert_eq!(world.evicted.len(), 1, "the replacement is awaited");

    let mut spilled = world.clone();
    spilled.add("r0", 1, REPLICA);
    spilled.pods.get_mut("r0").unwrap()["status"] =
        yaml("conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable}]");
    spilled.write(9);
    spilled.after(0);
    spilled.after(119);
    assert_eq!(spilled.evicted.len(), 1);
    spilled.after(1);
    assert_eq!(spilled.evicted.len(), 2);

    for name in ["r0", "r1"] {
        world.add(name, 1, REPLICA);
        world.settle();
    }
    assert_eq!(world.places(), "a0 home0 home0");
}

#[test]
fn the_webhook_gates_only_what_placement_must_see_first() {
    let selective = "strategy: Remote, podSelector: {matchLabels: {app: q}}";
    for (offloading, patch, is_gated) in [
        (REMOTE, "", true),
        (REMOTE, "spec: {nodeName: home0}", false),
        (REMOTE, "metadata: {annotations: {spillway.dev/own-placement: 'true'}}", false),
        (selective, "", false),
        ("", "", false),
        ("", URGENT, true),
        ("", "spec: {priority: 2000000000}", false),
        ("", &member("g", 2), true),
    ] {
        let mut world = World::new(offloading, &[], &[]);
        world.add("p", 1, patch);
        assert_eq!(world.places() == "gated", is_gated, "{offloading} {patch}");
    }
}

#[test]
fn no_pod_stays_gated_once_its_namespace_is_no_longer_offloaded() {
    let mut world = World::new(REMOTE, &[2], &[]);
    world.add_many("g", 2, 1, &member("g", 3));
    world.offloading = None;
    world.settle();
    assert_eq!(world.places(), "home0 home0");
}

#[test]
fn a_pod_goes_home_first_and_else_where_all_its_data_is() {
    let mounts = "spec: {volumes: [{name: d, persistentVolumeClaim: {claimName: d}}, {name: c, persistentVolumeClaim: {claimName: c}}]}";
    for (patch, state, expected, words) in [
        (mounts.to_owned(), "Bound", "home0 b0", "b is being asked"),
        (format!("{mounts}, {}", member("g", 2)), "Bound", "b0 b0", "b is being asked"),
        (
            mounts.to_owned(),
            "Unbound",
            "home0 -",
            "spillway-a: does not have the data of claim d; spillway-b: its claim mirror, which is to hold the data of claim d, is not bound",
        ),
    ] {
        let mut world = World::new("", &[1], &[("priority: 9", &[8]), ("", &[8])]);
        world.add_claim("d", DataSite::Home, "spillway.dev/same-data: b=mirror");
        world.add_claim("c", DataSite::Home, "spillway.dev/cache: 'true'");
        let status = std::sync::Arc::make_mut(world.offloading.as_mut().unwrap()).status.as_mut().unwrap();
        status.peers[1].claims.insert("mirror".to_owned(), state.to_owned());
        world.add_many("p", 2, 1, &patch);
        world.schedule();
        assert_says(&told(&world.write(9), "p1"), words);
        world.settle();
        assert_eq!((&*world.places(), world.pods["p1"].to_string().contains("bind")), (expected, state == "Bound"));
    }
}

#[test]
fn claimed_devices_are_counted_on_each_real_node() {
    let generated = |name: &str| {
        format!(
            "spec: {{resourceClaims: [{{name: r, resourceClaimTemplateName: t}}]}}, status: {{resourceClaimStatuses: [{{name: r, resourceClaimName: {name}}}]}}"
        )
    };
    let shared = |_: &str| "spec: {resourceClaims: [{name: r, resourceClaimName: p0}]}".to_owned();
    let grouped = |name: &str| format!("{}, {}", generated(name), member("g", 3));
    let cases: [(PodNaming, &str, &str, &str); 8] = [
        (&generated, "class: gpu", "b0 a1 a1", ""),
        (
            &generated,
            "class: gpu, count: 2",
            "a1 a0 -",
            "wants 2 of class gpu as it selects them, and the most devices that one node has free is 1",
        ),
        (&generated, "class: gpu, $B", "b0 a0 -", ""),
        (&shared, "class: gpu, count: 3", "a0 a0 a0", ""),
        (&grouped, "class: gpu", "a1 a1 a0", ""),
        (&grouped, "class: gpu, $B", "gated gated gated", "No site has room for all 3"),
        (&generated, "class: other", "- - -", "has no DeviceClass other"),
        (
            &generated,
            "class: gpu, adminAccess: true",
            "- - -",
            "StaysHome: This pod cannot run on a peer: resourceClaim p2 asks for adminAccess",
        ),
    ];
    for (patch, request, expected, words) in cases {
        let mut world = World::new("", &[0], &[("", &[0, 0]), ("", &[0])]);
        world.slices = vec![("a0", "AAB"), ("a1", "AA"), ("b0", "B")];
        for name in ["p0", "p1", "p2"] {
            world.device_claims.push(claim(name, &format!("{{exactly: {{{request}}}}}")));
            world.add(name, 0, &patch(name));
        }
        assert_says(&told(&world.settle(), "p2"), words);
        assert_eq!(world.places(), expected, "{request}");
    }
}

#[test]
fn a_pod_goes_only_to_a_peer_that_it_has_no_tie_on() {
    let peers: Peers = &[("priority: 9", &[8]), ("", &[8])];
    for (strategy, ties, place, words) in [
        ("", [Some(Certain), None], "b0", ""),
        (
            "",
            [Some(Certain), Some(Precaution)],
            "-",
            "TiedToHome: This pod is not sent to a, since it is tied. Untie it.",
        ),
        ("", [Some(Pending), None], "-", "Waiting a moment for a"),
        (REMOTE, [Some(Pending), Some(Certain)], "gated", "Waiting a moment for a"),
    ] {
        let mut world = World::new(strategy, &[0], peers);
        world.ties.insert('p', ties.into());
        world.add("p", 1, "");
        let decision = world.settle();
        assert_eq!(world.places(), place, "{ties:?}");
        assert_says(&told(&decision, "p"), words);
    }
}

#[test]
fn a_tied_pod_runs_at_home_under_remote_and_holds_its_group_there() {
    let mut world = World::new(REMOTE, &[8], &[("", &[8])]);
    world.ties.insert('p', vec![Some(Certain)]);
    world.add("p", 1, "");
    world.settle();
    assert_eq!(world.places(), "home0");

    let mut world = World::new("", &[0], &[("", &[8])]);
    world.ties.insert('p', vec![Some(Certain)]);
    world.add("a", 1, &member("g", 2));
    world.add("p", 1, &member("g", 2));
    assert_says(&told(&world.settle(), "a"), "p cannot leave");
    assert_eq!(world.places(), "gated gated");
}

#[test]
fn a_pod_that_tolerates_every_taint_is_kept_off_the_peers_that_it_has_a_tie_on() {
    let mut world = World::new("", &[0], &[("", &[8]), ("", &[8])]);
    world.ties.insert('p', vec![Some(Certain), None]);
    world.add("p", 1, "spec: {tolerations: [{operator: Exists}]}");
    assert_eq!(world.places(), "gated");
    world.write(usize::MAX);
    let required =
        &world.pods["p"]["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    assert_eq!(
        required["nodeSelectorTerms"],
        yaml("[{matchExpressions: [{key: spillway.dev/peer, operator: NotIn, values: [a]}]}]")
    );
}

#[test]
fn a_tie_that_comes_later_takes_back_the_replicas_that_were_checked_one_at_a_time() {
    let mut world = World::new("", &[0], &[("", &[8])]);
    world.add_many("r", 3, 1, REPLICA);
    world.add("run-once", 1, "");
    world.settle();
    let offer = &mut world.pods.get_mut("r2").unwrap()["metadata"]["annotations"]["spillway.dev/offer"];
    *offer = text(offer).replace(",\"untied\":true", "").into();
    world.ties.insert('r', vec![Some(Precaution)]);
    world.settle();
    assert_eq!(world.evicted, [""; 0]);
    world.ties.insert('r', vec![Some(Certain)]);
    world.write(usize::MAX);
    assert_eq!(world.evicted, ["r0"]);
    world.settle();
    assert_eq!(world.evicted, ["r0", "r1"]);
}
