//! The peers of the model: their sessions, their schedulers, and what home cannot see of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::world::{GPU, World};
use crate::fixtures::at;
use crate::k8s::object::MetaExt;
use crate::k8s::resources::Resources;
use crate::model::node::partition::{NodeSummary, peer_in_name};
use crate::model::pod::info::PodInfo;
use crate::model::pod::reservation::{Answer, Outlook, Progress};

/// How a peer differs from what home's estimate assumes.
#[derive(Clone, Debug, Default)]
pub struct Conduct {
    /// The GPUs that other tenants use, by host.
    pub tenants: BTreeMap<String, u32>,
    /// The most GPUs that the namespace may request.
    pub quota: Option<u32>,
    /// The one answer that the peer gives about every reserved pod.
    pub always: Option<Progress>,
    pub keeps_addresses: bool,
}

#[derive(Clone)]
pub struct Foreign {
    pub peer: String,
    pub reservation: Option<Box<str>>,
    pub requests: Resources,
    pub host: Option<String>,
    /// The peer's admission has accepted the pod.
    pub exists: bool,
    pub has_started: bool,
    pub answer: Option<Answer>,
}

fn peer_of(pod: &PodInfo) -> Option<&str> {
    let reserved = pod.offered_node().filter(|_| pod.reservation().is_some() && !pod.is_deleting);
    pod.node.as_deref().or(reserved).and_then(peer_in_name)
}

impl World {
    /// Each session brings its peer up to date, and each peer's scheduler and kubelets act.
    pub fn serve(&mut self) {
        let pods = self.infos();
        let id_of = |pod: &PodInfo| pod.reservation().map(|reservation| reservation.id.clone());
        self.foreign.retain(|name, foreign| {
            let pod = pods.iter().find(|pod| pod.key.name == *name);
            pod.is_some_and(|pod| peer_of(pod) == Some(&foreign.peer) && id_of(pod) == foreign.reservation)
        });
        for pod in &pods {
            let Some(peer) = peer_of(pod) else { continue };
            let new = || Foreign {
                peer: peer.to_owned(),
                reservation: id_of(pod),
                requests: pod.shape.requests.clone(),
                host: None,
                exists: false,
                has_started: false,
                answer: None,
            };
            let mut foreign = self.foreign.get(&pod.key.name).cloned().unwrap_or_else(new);
            let progress = self.admit_and_schedule(pod, &mut foreign);
            if foreign.answer.as_ref().is_none_or(|answer| answer.progress != progress) {
                let reservation = id_of(pod).unwrap_or_default();
                let since = at(self.now);
                foreign.answer =
                    Some(Answer { reservation, progress, message: String::new(), since, outlook: Outlook::Unknown });
            }
            let mut fellows = pods.iter().filter(|other| id_of(pod).is_some() && id_of(other) == id_of(pod));
            foreign.has_started |=
                progress == Progress::Held && pod.node.is_some() && fellows.all(|it| it.node.is_some());
            self.foreign.insert(pod.key.name.clone(), foreign);
        }
    }

    fn admit_and_schedule(&self, pod: &PodInfo, foreign: &mut Foreign) -> Progress {
        let conduct = self.conduct.get(&foreign.peer).cloned().unwrap_or_default();
        let steered = pod.offer.as_ref().and_then(|offer| offer.host.as_deref());
        // A pod that is not reserved goes where it is steered without a look, so that the estimate is put to the test.
        if foreign.reservation.is_none() {
            foreign.host = steered.map(str::to_owned);
            return Progress::Held;
        }
        if let Some(always) = conduct.always.filter(|_| pod.node.is_none()) {
            return always;
        }
        let admitted = self.foreign.values().filter(|other| other.peer == foreign.peer && other.exists);
        let used: i128 = admitted.map(|other| other.requests.get(GPU)).sum();
        foreign.exists |=
            conduct.quota.is_none_or(|quota| used + foreign.requests.get(GPU) <= i128::from(quota) * 1000);
        if !foreign.exists {
            return Progress::OverQuota;
        }
        // Without a host in mind, the pod was counted on a node that the autoscaler adds at once.
        if foreign.host.is_some() || steered.is_none() {
            return Progress::Held;
        }
        let (_, hosts) = self.peers.iter().find(|(peer, _)| peer.metadata.name() == foreign.peer).unwrap();
        let has_room = |host: &&Arc<NodeSummary>| {
            let mut wanted = self.load(&host.name);
            wanted.add(&foreign.requests);
            wanted.set(GPU, wanted.get(GPU) + 1000 * i128::from(conduct.tenants.get(&host.name).copied().unwrap_or(0)));
            foreign.requests.iter().all(|(name, amount)| amount == 0 || wanted.get(name) <= host.allocatable.get(name))
        };
        let chosen = hosts.iter().filter(has_room).min_by_key(|host| Some(&*host.name) != steered);
        foreign.host = chosen.map(|host| host.name.clone());
        if chosen.is_some() { Progress::Held } else { Progress::NoRoom }
    }

    /// Gives a bound pod a foreign pod that runs on this host.
    pub fn put_on_host(&mut self, name: &str, host: &str) {
        let pod: PodInfo = crate::fixtures::project(&self.pods[name]);
        let foreign = Foreign {
            peer: host[..1].to_owned(),
            reservation: None,
            requests: pod.shape.requests.clone(),
            host: Some(host.to_owned()),
            exists: true,
            has_started: true,
            answer: None,
        };
        self.foreign.insert(name.to_owned(), foreign);
    }

    pub fn conduct_of(&mut self, peer: &str) -> &mut Conduct {
        self.conduct.entry(peer.to_owned()).or_default()
    }

    /// Whether the pod's containers run, at home or on a peer.
    pub fn has_started(&self, pod: &PodInfo) -> bool {
        let is_at_home = pod.node.as_deref().is_some_and(|node| peer_in_name(node).is_none());
        is_at_home || self.foreign.get(&pod.key.name).is_some_and(|foreign| foreign.has_started)
    }
}
