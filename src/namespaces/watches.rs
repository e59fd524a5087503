//! The watches on one foreign namespace. They see only objects that carry our labels.

use futures::{FutureExt, future::join_all};

use super::plan::lifecycle::Watches;
use crate::cluster::{Peer, kind_of};
use crate::k8s::problems::Problem;
use crate::k8s::{Error, kind};
use crate::ownership::plan::Owner;
use crate::reflection::plan::Reflected;

pub(super) async fn fill(peer: &Peer, owner: &Owner) {
    let ours = &peer.ours;
    let informer = |kind| {
        peer.informers
            .of(kind)
            .namespace(&owner.foreign_namespace)
            .labels(&owner.selector())
            .filed_under(&owner.namespace)
    };
    let others = [
        informer(kind::PODS).fill(&ours.pods).boxed(),
        informer(kind::REPLICA_SETS).fill(&ours.replica_sets).boxed(),
        informer(kind::CLAIMS).fill(&ours.claims).boxed(),
    ];
    join_all(others.into_iter().chain(
        Reflected::ALL.map(|kind| ours.store(kind).fill(informer(kind_of(kind)).labels(&kind.selector(owner)))),
    ))
    .await;
}

pub(super) async fn listed(peer: &Peer, namespace: &str) {
    let ours = &peer.ours;
    tokio::join!(
        ours.pods.listed(namespace),
        ours.replica_sets.listed(namespace),
        ours.claims.listed(namespace),
        join_all(Reflected::ALL.map(|kind| ours.store(kind).listed(namespace)))
    );
}

/// How the watches that were started on the foreign namespace with this UID are doing.
pub(super) fn progress(peer: &Peer, namespace: &str, uid: String) -> Watches {
    let is_stale = |problem: &Problem| problem.namespace.as_deref() == Some(namespace) && problem.is_stale();
    let of_pods = peer.informers.problems.find(|problem| is_stale(problem) && problem.kind == kind::PODS);
    Watches {
        uid,
        listed: listed(peer, namespace).now_or_never().is_some(),
        pods_are_stale: of_pods.is_some(),
        stale: of_pods.or_else(|| peer.informers.problems.find(is_stale)),
    }
}

pub(super) fn is_refused(peer: &Peer, namespace: &str) -> bool {
    peer.informers.problems.any(|problem| {
        problem.namespace.as_deref() == Some(namespace) && problem.error().is_some_and(Error::is_refusal)
    })
}
