//! The watches on one foreign namespace. They see only objects that carry our labels.

use futures::{FutureExt, future::join_all};

use crate::engine::{Error, kind};
use crate::peer::{Peer, kind_of};
use crate::plan::metadata::Owner;
use crate::plan::reflect::Reflected;

pub(super) async fn fill(peer: &Peer, owner: &Owner) {
    let ours = &peer.ours;
    let feed = |kind| {
        peer.feeds.of(kind).namespace(&owner.foreign_namespace).labels(&owner.selector()).filed_under(&owner.namespace)
    };
    let others = [
        feed(kind::PODS).fill(&ours.pods).boxed(),
        feed(kind::REPLICA_SETS).fill(&ours.carriers).boxed(),
        feed(kind::CLAIMS).fill(&ours.claims).boxed(),
    ];
    join_all(
        others
            .into_iter()
            .chain(Reflected::ALL.map(|kind| ours.shelf(kind).fill(feed(kind_of(kind)).labels(&kind.selector(owner))))),
    )
    .await;
}

pub(super) async fn listed(peer: &Peer, namespace: &str) {
    let ours = &peer.ours;
    tokio::join!(
        ours.pods.listed(namespace),
        ours.carriers.listed(namespace),
        ours.claims.listed(namespace),
        join_all(Reflected::ALL.map(|kind| ours.shelf(kind).listed(namespace)))
    );
}

pub(super) fn trouble(peer: &Peer, namespace: &str) -> Option<Error> {
    let ours = &peer.ours;
    let copies = Reflected::ALL.map(|kind| ours.shelf(kind).trouble(namespace));
    [ours.pods.trouble(namespace), ours.carriers.trouble(namespace), ours.claims.trouble(namespace)]
        .into_iter()
        .chain(copies)
        .flatten()
        .next()
}
