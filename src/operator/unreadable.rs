//! Says so on a custom resource that this version cannot read, since no other controller sees it.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use crate::api::condition;
use crate::cluster::Home;
use crate::k8s::error::Absence;
use crate::k8s::object::Key;
use crate::k8s::problems::Cause;
use crate::k8s::{Again, Error, Kind, Queue, kind};

const KINDS: [Kind; 2] = [kind::FOREIGN_CLUSTERS, kind::OFFLOADINGS];

pub(super) async fn run(home: Arc<Home>) {
    let queue = Queue::new("", "unreadable");
    let on_trouble = queue.clone();
    let _trigger = home.feeds.troubles.subscribe(move |trouble| match &trouble.cause {
        Cause::Unreadable(key, _) if KINDS.contains(&trouble.kind) => on_trouble.add((trouble.kind, key.clone())),
        _ => {}
    });
    for kind in KINDS {
        queue.extend(home.feeds.troubles.unreadable_keys(kind).into_iter().map(|key| (kind, key)));
    }
    queue.run(1, |(kind, key)| mark(&home, kind, key)).await;
}

async fn mark(home: &Home, kind: Kind, key: Key) -> Result<Again, Error> {
    let Some(finding) = home.feeds.troubles.unreadable(kind, |unreadable| *unreadable == key) else { return Ok(None) };
    let objects = if key.namespace.is_empty() { home.api.all(kind) } else { home.api.of(kind, &key.namespace) };
    let Some(old) = objects.get(&key.name).await? else { return Ok(None) };
    let mut conditions = condition::readable(&old["status"]["conditions"]).unwrap_or_default();
    condition::set(
        &mut conditions,
        condition::READY,
        &Err(finding),
        old["metadata"]["generation"].as_i64(),
        Timestamp::now(),
    );
    let mut new = old.clone();
    new["status"]["conditions"] = json!(conditions);
    objects.change(Some("status"), &old, &new).await.found().map(|_| None)
}
