//! Says so on a custom resource that this version cannot read, since no other controller sees it.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use crate::api::condition;
use crate::cluster::Home;
use crate::k8s::error::Absence;
use crate::k8s::object::Key;
use crate::k8s::problems::Fault;
use crate::k8s::{Error, Kind, RequeueAfter, WorkQueue, kind};

const KINDS: [Kind; 2] = [kind::FOREIGN_CLUSTERS, kind::OFFLOADINGS];

pub(super) async fn run(home: Arc<Home>) {
    let queue = WorkQueue::new("", "unreadable");
    let on_trouble = queue.clone();
    let _trigger = home.informers.problems.subscribe(move |problem| match &problem.fault {
        Fault::Unreadable(key, _) if KINDS.contains(&problem.kind) => on_trouble.add((problem.kind, key.clone())),
        _ => {}
    });
    for kind in KINDS {
        queue.extend(home.informers.problems.unreadable_keys(kind).into_iter().map(|key| (kind, key)));
    }
    queue.run(1, |(kind, key)| mark(&home, kind, key)).await;
}

async fn mark(home: &Home, kind: Kind, key: Key) -> Result<RequeueAfter, Error> {
    let Some(cause) = home.informers.problems.unreadable(kind, |unreadable| *unreadable == key) else {
        return Ok(None);
    };
    let objects = if key.namespace.is_empty() { home.api.all(kind) } else { home.api.of(kind, &key.namespace) };
    let Some(old) = objects.get(&key.name).await? else { return Ok(None) };
    let mut conditions = condition::readable(&old["status"]["conditions"]).unwrap_or_default();
    condition::set(
        &mut conditions,
        condition::READY,
        &Err(cause),
        old["metadata"]["generation"].as_i64(),
        Timestamp::now(),
    );
    let mut new = old.clone();
    new["status"]["conditions"] = json!(conditions);
    objects.change(Some("status"), &old, &new).await.found().map(|_| None)
}
