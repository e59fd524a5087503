//! A home that borrows the peer by invitation, and the lender who sets its terms.

use crate::harness::*;

/// Runs `spillway invite` on the peer, for the account that has the case's name.
pub fn as_lender(t: &Case, flags: &str) -> Outcome {
    spillway(&format!("invite {} --kubeconfig @peer {}", t.name, flags.replace("$NAME", &t.name)))
}

/// A case with a ForeignCluster of its own, made from an invitation.
pub fn guest(flags: &str) -> Case {
    let mut t = Case::plain(Site::Peer);
    t.foreign_cluster.clone_from(&t.name);
    let invitation = t.file("invitation", as_lender(&t, flags).ok());
    spillway(&format!("peer {} --network direct --no-canary --invitation {invitation}", t.name)).ok();
    t
}

/// Does a scheduler's part, where the peer has none.
pub fn bind_on_peer(t: &Case, pod: &str, node: &str) {
    t.peer.wait("pods", pod, |pod| pod.is_object() && pod["spec"]["schedulingGates"].is_null());
    let binding = format!("{{apiVersion: v1, kind: Binding, metadata: {{name: {pod}}}, target: {{name: {node}}}}}");
    t.peer.post("pods", &format!("{pod}/binding"), &binding).unwrap();
}

/// Does a scheduler's and a kubelet's part, where the peer has neither. Gives the foreign pod.
pub fn run_on_peer(t: &Case, pod: &str, node: &str) -> Value {
    bind_on_peer(t, pod, node);
    let container = "{name: main, image: x, imageID: x, ready: true, restartCount: 0, state: {running: {}}}";
    let conditions = "[{type: Ready, status: 'True'}, {type: ContainersReady, status: 'True'}]";
    let started = format!("phase: Running, startTime: '{:.0}'", jiff::Timestamp::now());
    let status = format!("status: {{{started}, conditions: {conditions}, containerStatuses: [{container}]}}");
    let foreign = t.peer.patch("pods", &format!("{pod}/status"), &status);
    t.home.ready(pod);
    foreign
}
