//! Watches both clusters directly, throughout a run, for any broken promise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use kube::api::{ApiResource, DynamicObject};
use kube_runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::*;

#[derive(Default)]
pub struct Testimony {
    pub violations: BTreeSet<String>,
    /// For each app, the containers that were started on the peer.
    pub starts: BTreeMap<String, BTreeSet<String>>,
    /// Those of earlier runs too, since word of them may come late.
    containers: BTreeSet<String>,
    phases: BTreeMap<String, usize>,
    members: BTreeSet<String>,
    /// The foreign pods that each Job has had.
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
                if pod["spec"]["nodeName"].is_string() && pod["metadata"]["deletionTimestamp"].is_string() {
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
        if let Some(job) =
            pod["metadata"]["labels"]["batch.kubernetes.io/controller-uid"].as_str().filter(|_| app == "job")
        {
            let group = self.groups.entry(job.to_owned()).or_default();
            group.insert(name_of(pod).to_owned());
            if group.len() < 2 && pod["spec"]["schedulingGates"].is_null() {
                self.violations.insert(format!("{} was released without the rest of its group", name_of(pod)));
            }
        }
        if self.members.len() > 1 {
            self.violations.insert(format!("two live copies of {}", name_of(pod)));
        }
    }
}
