//! Watches both clusters directly, throughout a run, for any broken promise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use kube::api::{ApiResource, DynamicObject};
use kube_runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::*;

const HELD_BY: &str = "spillway.dev/held-by";

#[derive(Default)]
pub struct Testimony {
    pub violations: BTreeSet<String>,
    /// For each app, the containers that were started on the peer.
    pub starts: BTreeMap<String, BTreeSet<String>>,
    /// Those of earlier runs too, since word of them may come late.
    containers: BTreeSet<String>,
    phases: BTreeMap<String, usize>,
    members: BTreeSet<String>,
    /// The foreign pods of each reservation that have had a node.
    groups: BTreeMap<String, BTreeSet<String>>,
}

pub struct Witness {
    pub testimony: Arc<Mutex<Testimony>>,
    _task: AbortOnDropHandle<()>,
}

/// Each state of each pod, and whether it is the last.
fn pods(api: &Api) -> impl futures::Stream<Item = (Value, bool)> + use<> {
    let pods = kube::Api::<DynamicObject>::namespaced_with(
        api.client(),
        &api.namespace,
        &ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk("", "v1", "Pod")),
    );
    watcher::watcher(pods, watcher::Config::default()).filter_map(async |event| match event.ok()? {
        Event::Apply(pod) | Event::InitApply(pod) => Some((json!(pod), false)),
        Event::Delete(pod) => Some((json!(pod), true)),
        _ => None,
    })
}

impl Witness {
    pub fn of(t: &Case) -> Self {
        let (testimony, home, peer) = (Arc::<Mutex<Testimony>>::default(), t.home.clone(), t.peer.clone());
        let shared = testimony.clone();
        let task = RUNTIME.spawn(async move {
            let at_home = pods(&home).for_each(async |(pod, _)| shared.lock().at_home(&pod));
            let abroad = pods(&peer).for_each(async |(pod, is_gone)| {
                shared.lock().abroad(&pod, is_gone);
                // Deletion cannot be undone, so a home pod that is still wanted now was wanted then.
                let was_only_held = pod["metadata"]["annotations"][HELD_BY].is_string()
                    && first_container(&pod)["containerID"].is_null();
                if pod["spec"]["nodeName"].is_string()
                    && pod["metadata"]["deletionTimestamp"].is_string()
                    && !was_only_held
                {
                    let path = format!(
                        "/api/v1/namespaces/{}/pods/{}",
                        home.namespace,
                        text(&pod["metadata"]["annotations"]["spillway.dev/home-name"])
                    );
                    let source: Value = home
                        .call("GET", &path, None)
                        .await
                        .map(|source| serde_json::from_str(&source).unwrap())
                        .unwrap_or_default();
                    if pod["metadata"]["labels"]["spillway.dev/source-uid"] == uid_of(&source)
                        && source["metadata"]["deletionTimestamp"].is_null()
                    {
                        shared.lock().violations.insert(format!("the wanted pod {} was deleted", name_of(&pod)));
                    }
                }
            });
            futures::future::join(at_home.boxed(), abroad.boxed()).await;
        });
        Self { testimony, _task: AbortOnDropHandle::new(task) }
    }
}

impl Testimony {
    /// How many containers each app has started on the peer since the last call.
    pub fn take_starts(&mut self) -> Vec<String> {
        let starts = std::mem::take(&mut self.starts);
        starts.iter().map(|(app, containers)| format!("{app}: {}", containers.len())).collect()
    }

    fn at_home(&mut self, pod: &Value) {
        let rank = ["Pending", "Running", "Succeeded", "Failed"]
            .iter()
            .position(|phase| pod["status"]["phase"] == *phase)
            .unwrap();
        if self
            .phases
            .insert(uid_of(pod).to_owned(), rank)
            .is_some_and(|before| rank < before || (before >= 2 && rank != before))
        {
            self.violations.insert(format!("the phase of {} went back", name_of(pod)));
        }
    }

    fn abroad(&mut self, pod: &Value, is_gone: bool) {
        let app = text(&pod["metadata"]["labels"]["app"]);
        if let Some(container) = first_container(pod)["containerID"].as_str()
            && self.containers.insert(container.to_owned())
        {
            self.starts.entry(app.to_owned()).or_default().insert(container.to_owned());
        }
        if app.starts_with("db")
            && !is_gone
            && pod["spec"]["nodeName"].is_string()
            && !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
        {
            self.members.insert(uid_of(pod).to_owned());
        } else {
            self.members.remove(uid_of(pod));
        }
        if matches!(app, "job" | "ranks") && pod["spec"]["nodeName"].is_string() {
            let group = self.groups.entry(text(&pod["metadata"]["annotations"][HELD_BY]).to_owned()).or_default();
            group.insert(uid_of(pod).to_owned());
            if group.len() < 2 && first_container(pod)["containerID"].is_string() {
                self.violations.insert(format!("{} started without the rest of its group", name_of(pod)));
            }
        }
        if self.members.len() > 1 {
            self.violations.insert(format!("two live copies of {}", name_of(pod)));
        }
    }
}
