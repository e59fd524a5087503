//! Counts what is on every site, and what is on its way there.

use std::collections::HashMap;

use jiff::SignedDuration;

use super::node_info::{Host, NodeInfo};
use super::site::Site;
use super::snapshot::{PeerInfo, Sight, Snapshot};
use crate::model::node::capacity::Usage;
use crate::model::pod::info::PodInfo;

/// The index of home among the sites. Each peer's is one more than its own.
pub const HOME: usize = 0;
/// A quota often refuses a pod for a moment, while its predecessor ends.
const LASTING_REFUSAL: SignedDuration = SignedDuration::from_secs(10);

/// The node where a pod is or is expected, and the real one there on which its room was counted.
pub fn destination<'a>(snapshot: &Snapshot, pod: &'a PodInfo) -> Option<(Option<&'a str>, Option<&'a str>)> {
    let offer = pod.offer.as_deref();
    match pod.node.as_deref().or(pod.nominated.as_deref()) {
        Some(node) if snapshot.locate(node).is_some() => {
            Some((Some(node), offer.and_then(|offer| offer.host.as_deref())))
        }
        Some(node) => Some((None, Some(node))),
        None => offer
            .filter(|offer| offer.stands(snapshot.now) && !pod.is_deleting)
            .map(|offer| (offer.node.as_deref(), offer.host.as_deref())),
    }
}

pub fn sites(snapshot: &Snapshot) -> Vec<Site<'_>> {
    let mut devices = snapshot.home_devices.by_node();
    let hosts = snapshot
        .home_nodes
        .iter()
        .map(|node| Host::new(node, node.allocatable.clone(), devices.remove(&*node.name).unwrap_or_default()));
    let home = NodeInfo { hosts: hosts.collect(), devices: Some(&snapshot.home_devices), ..NodeInfo::default() };
    let home = Site { nodes: vec![home], ..Site::default() };
    let mut sites: Vec<_> = std::iter::once(home).chain(snapshot.peers.iter().enumerate().map(unused)).collect();
    let hosts: Vec<_> = sites.iter().map(hosts_by_name).collect();
    let bound: Vec<_> = snapshot.peers.iter().map(hosts_of_our_pods).collect();
    let mut on_their_way = Vec::new();
    for pod in &snapshot.pods {
        let rules = snapshot.rules_for(pod);
        let destination = destination(snapshot, pod);
        let resident = snapshot.resident(pod);
        let place = destination.and_then(|(node, _)| snapshot.locate(node?));
        // A toleration cannot be taken back, so home's scheduler may take up an old offer at any time.
        if pod.is_unbound() {
            let mut peers: Vec<_> = pod.shape.offers().filter_map(|node| Some(snapshot.locate(node)?.0)).collect();
            peers.sort_unstable();
            peers.dedup();
            for peer in peers {
                if place.is_none_or(|(own, _)| own != peer) {
                    sites[peer + 1].charge(pod, rules);
                }
            }
        }
        let Some((peer, node)) = place else {
            let host = destination.filter(|(node, _)| node.is_none()).and_then(|(_, host)| hosts[HOME].get(host?));
            if let Some((_, host)) = host {
                sites[HOME].nodes[0].add(resident, Some(*host));
            }
            continue;
        };
        let site = &mut sites[peer + 1];
        site.charge(pod, rules);
        if pod.is_over_quota
            && snapshot.now.duration_since(pod.offer.as_ref().map_or(pod.created, |offer| offer.at)) > LASTING_REFUSAL
        {
            site.over_quota.push(pod);
        }
        match bound[peer].get(&*pod.uid).map(|host| hosts[peer + 1].get(host)) {
            Some(Some((own, host))) if *own == node => site.nodes[node].add(resident, Some(*host)),
            // Its host has since moved to another pool, or is gone.
            Some(elsewhere) => {
                site.nodes[node].add(resident, None);
                if let Some((other, host)) = elsewhere {
                    site.nodes[*other].settle(resident, *host);
                }
            }
            None if pod.shape.obstacles.on(&snapshot.peers[peer].resource.spec).is_some() => {
                site.nodes[node].add(resident, None);
            }
            None => on_their_way.push((peer + 1, node, resident, destination.and_then(|(_, host)| host))),
        }
    }
    // Those that have a host in mind go first, so that the others are not counted in their place.
    on_their_way.sort_by_key(|(.., host)| host.is_none());
    for (site, node, resident, counted) in on_their_way {
        let room = &mut sites[site].nodes[node];
        let counted =
            counted.and_then(|name| hosts[site].get(name)).filter(|(own, _)| *own == node).map(|(_, host)| *host);
        let host = counted.filter(|host| room.hosts[*host].free.covers(&resident.pod.shape.requests));
        room.add(resident, host.or_else(|| room.host_for(resident, |_| true)));
    }
    sites
}

/// A peer without our pods. Those are counted from home's side, so that none is missed or counted twice between watches.
fn unused((index, peer): (usize, &PeerInfo)) -> Site<'_> {
    let nothing = Usage::default();
    let mut usage = &nothing;
    let mut real: &[_] = &[];
    let mut visible = None;
    if let Sight::Read { nodes, others, devices, .. } = &peer.sight {
        usage = others;
        real = nodes;
        visible = devices.as_deref();
    }
    let mut devices = visible.map(crate::devices::plan::Devices::by_node).unwrap_or_default();
    let nodes = peer.nodes.iter().map(|shown| {
        let own = real.iter().filter(|node| !shown.spec.is_fixed() && shown.spec.includes(node));
        let mut node = NodeInfo {
            shown: Some(shown),
            free: shown.summary.allocatable.clone(),
            hosts: own
                .map(|node| Host::new(node, usage.free_on(node), devices.remove(&*node.name).unwrap_or_default()))
                .collect(),
            devices: visible,
            spare_hosts: shown.spec.nodes_to_come(real.iter().map(AsRef::as_ref)),
            pods: Vec::new(),
        };
        node.promise_host();
        node
    });
    Site { peer: Some((index, peer)), nodes: nodes.collect(), ..Site::default() }
}

fn hosts_by_name<'a>(site: &Site<'a>) -> HashMap<&'a str, (usize, usize)> {
    let of_node = |(node, room): (usize, &NodeInfo<'a>)| {
        room.hosts.iter().enumerate().map(|(index, host)| (host.node.name.as_str(), (node, index))).collect::<Vec<_>>()
    };
    site.nodes.iter().enumerate().flat_map(of_node).collect()
}

/// The real node of each of our pods, by the home pod's UID.
fn hosts_of_our_pods(peer: &PeerInfo) -> HashMap<&str, &str> {
    let Sight::Read { ours, .. } = &peer.sight else { return HashMap::new() };
    ours.iter().filter_map(|pod| Some((pod.source(), pod.node.as_deref()?))).collect()
}
