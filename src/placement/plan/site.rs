//! The room on one site, which is home or one peer with all its pools, and how pods are fitted into it.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::candidate::Candidate;
use super::filter::Trial;
use super::hosts::Resident;
use super::node_info::NodeInfo;
use super::score;
use super::score::Rank;
use super::snapshot::{Access, NamespaceRules, PeerInfo, Sight};
use crate::api::Strategy;
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::model::claim::DataSite;
use crate::model::node::partition::NodeSummary;
use crate::model::pod::info::PodInfo;

#[derive(Clone, Default)]
pub struct Site<'a> {
    /// `None` for home. The index is the peer's in the snapshot.
    pub peer: Option<(usize, &'a PeerInfo)>,
    pub nodes: Vec<NodeInfo<'a>>,
    /// What each namespace that has limits here may still use.
    pub allowances: HashMap<&'a str, Resources>,
    /// The pods that the peer's quota goes on refusing.
    pub over_quota: Vec<&'a PodInfo>,
}

/// Where on a site a pod fits.
#[derive(Clone, Copy)]
pub struct Spot {
    pub node: usize,
    pub host: Option<usize>,
    pub rank: Rank,
}

/// A site with a whole group counted on it.
pub struct Packing<'a> {
    pub site: Site<'a>,
    /// One for each member, in their order.
    pub spots: Vec<Spot>,
    pub rank: Rank,
}

impl<'a> Site<'a> {
    pub fn name(&self) -> &'a str {
        self.peer.map_or("home", |(_, peer)| peer.name())
    }

    pub fn allowance(&self, candidate: &Candidate) -> Option<std::borrow::Cow<'_, Resources>> {
        let (_, peer) = self.peer?;
        let counted = self.allowances.get(candidate.pod.key.namespace.as_str()).map(std::borrow::Cow::Borrowed);
        counted.or_else(|| candidate.rules.limits(peer.name()).map(std::borrow::Cow::Owned))
    }

    /// Counts a pod against its namespace's limits.
    pub fn charge(&mut self, pod: &'a PodInfo, rules: &NamespaceRules) {
        let Some((_, peer)) = self.peer.filter(|(_, peer)| rules.spec().limits.contains_key(peer.name())) else {
            return;
        };
        let allowance =
            self.allowances.entry(&pod.key.namespace).or_insert_with(|| rules.limits(peer.name()).unwrap_or_default());
        crate::model::usage::charge(allowance, &pod.shape.requests);
    }

    pub fn take(&mut self, candidate: &Candidate<'a>, spot: Spot) {
        self.nodes[spot.node].add(candidate.resident(), spot.host);
        self.charge(candidate.pod, candidate.rules);
    }

    pub fn has_company_for(&self, pod: Resident<'a>) -> bool {
        self.nodes.iter().any(|node| node.has_company_for(pod))
    }

    /// Whether the pod's namespace and strategy have anything to do with this site.
    pub fn concerns(&self, candidate: &Candidate) -> bool {
        match self.peer {
            Some((index, _)) => !matches!(candidate.access()[index], Access::Unselected(_)),
            None => !matches!(candidate.strategy, Strategy::Remote | Strategy::Manual),
        }
    }

    /// Why the pod cannot go to this site at all.
    fn closure(&self, candidate: &Candidate<'a>) -> Option<String> {
        let Some((index, peer)) = self.peer else {
            let away = candidate.data.iter().find(|(_, data)| data.site != DataSite::Home);
            let is_alone = candidate.has_company && !self.has_company_for(candidate.resident());
            return away.map(|(claim, _)| format!("does not have the data of claim {claim}")).or_else(|| {
                is_alone.then(|| "the pods that this one must share a host with run elsewhere".to_owned())
            });
        };
        match (&candidate.access()[index], &peer.sight) {
            (Access::Unselected(why), _) => Some(why.message.trim_end_matches('.').to_owned()),
            (Access::Closed(why), _) => Some(why.clone()),
            (Access::Pending, _) => Some("the namespace is not set up there yet".to_owned()),
            (_, Sight::Reading | Sight::Failing(_)) => Some("has not been read yet".to_owned()),
            _ if let Some(tie) = candidate.snapshot.tie(candidate.pod, index) => {
                Some(format!("the pod {}. {}", tie.fact, tie.fix.trim_end_matches('.')))
            }
            (Access::Open, _) => self.nodes.is_empty().then(|| "has no virtual node".to_owned()),
        }
    }

    fn trials<'t>(&'t self, candidate: &'t Candidate<'a>) -> impl Iterator<Item = (usize, Trial<'t, 'a>)> {
        self.nodes.iter().enumerate().filter_map(move |(index, room)| {
            let ((_, peer), node) = self.peer.zip(room.shown)?;
            Some((index, Trial { candidate, site: self, peer, node, room, host: OnceCell::new() }))
        })
    }

    /// The best spot that passes every filter.
    pub fn spot_for(&self, candidate: &Candidate<'a>) -> Option<Spot> {
        if self.closure(candidate).is_some() {
            return None;
        }
        if self.peer.is_none() {
            let mountable = |node: &NodeSummary| {
                let mut affinities = candidate.data.iter().filter_map(|(_, data)| data.home_nodes.as_ref());
                affinities.all(|nodes| {
                    nodes.node_selector_terms.iter().any(|term| selector::term_matches(term, &node.name, &node.labels))
                })
            };
            let host = self.nodes[0].host_for(candidate.resident(), mountable)?;
            let node = self.nodes[0].hosts[host].node;
            let rank = score::home(selector::preference(&candidate.shape.spec, &node.name, &node.labels));
            return Some(Spot { node: 0, host: Some(host), rank });
        }
        let fitting = self.trials(candidate).filter(|(_, trial)| trial.passes());
        best(fitting.map(|(node, trial)| Spot { node, host: trial.host(), rank: score::rank(&trial) }), |spot| {
            spot.rank
        })
    }

    /// What each of the site's nodes has against the pod.
    pub fn survey(&self, candidate: &Candidate<'a>) -> Vec<String> {
        let line =
            |name: &str, objection: Option<String>| format!("{name}: {}", objection.as_deref().unwrap_or("has room"));
        match self.closure(candidate) {
            None if self.peer.is_some() => {
                let chosen = self
                    .trials(candidate)
                    .filter(|(_, trial)| candidate.strategy != Strategy::Manual || trial.is_offered());
                chosen.map(|(_, trial)| line(&trial.node.spec.name, trial.objection())).collect()
            }
            None => vec![line("home", self.spot_for(candidate).is_none().then(|| self.nodes[0].lack(candidate)))],
            closure => vec![line(self.name(), closure)],
        }
    }

    /// Fits all of the members, the largest first. Otherwise gives the site as it was when one did not fit, and which.
    pub fn pack<'m>(mut self, members: &'m [Candidate<'a>]) -> Result<Packing<'a>, Misfit<'m, 'a>> {
        let size = |member: &Candidate| {
            (member.resident().claims.iter().map(|claim| claim.least()).sum::<usize>(), member.shape.requests.size())
        };
        let mut order: Vec<_> = members.iter().enumerate().collect();
        order.sort_by_cached_key(|(_, member)| std::cmp::Reverse(size(member)));
        let mut spots = Vec::new();
        let mut rank = Rank::default();
        for (index, member) in order {
            let Some(spot) = self.spot_for(member) else {
                return Err(Misfit { site: Box::new(self), member, fitted: spots.len() });
            };
            self.take(member, spot);
            rank.add(&spot.rank);
            spots.push((index, spot));
        }
        spots.sort_by_key(|(index, _)| *index);
        Ok(Packing { site: self, spots: spots.into_iter().map(|(_, spot)| spot).collect(), rank })
    }
}

/// The member of a group that did not fit, after so many had.
pub struct Misfit<'m, 'a> {
    site: Box<Site<'a>>,
    member: &'m Candidate<'a>,
    fitted: usize,
}

impl Misfit<'_, '_> {
    pub fn survey(&self, members: usize) -> Vec<String> {
        let lines = self.site.survey(self.member).into_iter();
        lines
            .map(|line| {
                if self.fitted == 0 { line } else { format!("{line}, once {} of the {members} are there", self.fitted) }
            })
            .collect()
    }
}

/// The first of the best, so that a tie goes by name.
pub fn best<T>(options: impl Iterator<Item = T>, rank: impl Fn(&T) -> Rank) -> Option<T> {
    options.min_by_key(|option| std::cmp::Reverse(rank(option)))
}
