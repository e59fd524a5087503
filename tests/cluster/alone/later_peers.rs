//! `offload` selects every peer that exists, so no other test may add one meanwhile.

use crate::harness::*;

#[test]
fn a_peer_that_is_added_later_gets_only_the_namespaces_that_ask_for_it() {
    let t = Case::plain(Site::Unstated);
    let open = Case::plain(Site::Unstated);
    until_eq(|| t.home.names("foreignclusters", ""), ["peer"]);
    spillway(&format!("offload {} --strategy manual", t.name)).ok();
    spillway(&format!("offload {} --strategy manual --all-peers", open.name)).ok();

    let mut later = Case::plain(Site::Peer);
    later.foreign_cluster.clone_from(&later.name);
    let said = spillway(&format!("peer {} --peer-kubeconfig @peer --network direct --no-canary", later.name));
    said.says(0, &format!("and will use it: {}.", open.name));
    let peers = |case: &Case| items(&case.home.get("namespaceoffloadings", "offloading")["status"]["peers"]).len();
    until_eq(|| peers(&open), 2);
    assert_eq!(peers(&t), 1);
}
