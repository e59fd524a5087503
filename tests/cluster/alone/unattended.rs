//! Nothing looks healthy while no operator runs.

use crate::harness::*;

#[test]
fn the_last_replica_to_stop_takes_back_ready() {
    let system = Api::of("home").within("spillway-system");
    let replicas = || system.names("pods", "app.kubernetes.io/component=operator");
    system.wait("foreignclusters", "peer", |peer| holds(peer, "Ready"));
    let first = until(replicas, |pods| pods.len() == 2).remove(0);
    system.delete("pods", &first);
    system.gone("pods", &first);
    assert_ne!(condition(&system.get("foreignclusters", "peer"), "Ready")["status"], "Unknown");

    let stopped = stop_operator();
    let after_all = condition(&system.get("foreignclusters", "peer"), "Ready");
    assert_eq!([&after_all["status"], &after_all["reason"]], ["Unknown", "OperatorStopped"]);
    spillway("status").says(4, "no operator runs");
    drop(stopped);
    system.wait("foreignclusters", "peer", |peer| holds(peer, "Ready"));
    spillway("status").says(0, "Ready");
}
