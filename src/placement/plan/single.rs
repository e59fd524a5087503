//! Places a pod that belongs to no group.

use std::sync::Arc;

use super::candidate::{Candidate, Purpose};
use super::decider::{Decider, SET_UP_TIMEOUT, Template};
use super::room::HOME;
use super::{Notice, Verdict, is_urgent};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{Strategy, keys};
use crate::model::namespace::not_offloaded;
use crate::model::pod::info::PodInfo;

pub const SCHEDULERS_TURN: &str = "Home's scheduler has yet to find that it has no room.";

pub fn other_gates(pod: &PodInfo) -> Option<Arc<Verdict>> {
    let gate = pod.other_gates().next()?;
    Some(Verdict::pending(format!("Waiting for the scheduling gate {gate} of {} to be lifted.", pod.key.name)))
}

impl<'a> Decider<'a> {
    pub fn place(&mut self, pod: &'a Arc<PodInfo>) {
        if self.snapshot.paused.contains(&pod.uid) {
            self.decision.watches_room = true;
            return self.tell(pod, &Verdict::pending("The last change to the pod failed, and will be tried again."));
        }
        if self.snapshot.rules_for(pod).offloading.is_none() {
            return self.place_unoffloaded(pod);
        }
        if let Some(offer) = pod.offer.as_ref().filter(|offer| offer.stands(self.snapshot.now)) {
            return self.await_binding(pod, offer);
        }
        let verdict = match Candidate::new(self.snapshot, pod, Purpose::Single) {
            Ok(candidate) => self.weigh(candidate),
            Err(missing) => Some(self.missing_claim(pod, missing)),
        };
        if let Some(verdict) = verdict {
            self.tell(pod, &verdict);
        }
    }

    fn place_unoffloaded(&mut self, pod: &'a Arc<PodInfo>) {
        // The label is there before the NamespaceOffloading if both come from one file, and it goes first.
        let label = self.snapshot.rules_for(pod).namespace.labels.get(keys::PLACEMENT);
        if pod.is_gated() && label.is_some() && !self.has_passed(pod.created, SET_UP_TIMEOUT) {
            return self.tell(pod, &Verdict::pending("Waiting a moment for the namespace's NamespaceOffloading."));
        }
        let is_remote = pod.is_gated() && label.is_some_and(|strategy| strategy == "Remote");
        let mut sites = Vec::new();
        if let Some(candidate) = Candidate::new(self.snapshot, pod, Purpose::Move).ok().filter(|_| pod.is_asked) {
            sites = candidate.tie().map_or_else(|| self.survey(&candidate), |tie| vec![tie.message]);
        }
        let notice = if is_remote { Notice::Warning } else { Notice::None };
        self.pass_over(pod, is_remote, &Arc::new(Verdict { cause: not_offloaded(&pod.key.namespace), sites, notice }));
    }

    /// Gives the verdict if the pod goes on waiting as it is.
    fn weigh(&mut self, mut candidate: Candidate<'a>) -> Option<Arc<Verdict>> {
        let Candidate { pod, strategy, rules, .. } = candidate;
        if let Some(verdict) = left_alone(&candidate) {
            self.pass_over(pod, false, &verdict);
            return None;
        }
        if let Some(wait) = self.await_device_claims(&candidate) {
            return Some(wait);
        }
        if let Some(tie) = candidate.tie() {
            self.keep_home(&candidate, tie);
            return None;
        }
        self.find_company(&mut candidate);
        // Home's scheduler does not know that a claim has its devices on a peer, and would give it others.
        let must_follow = pod.shares_devices && candidate.has_company;
        if strategy == Strategy::Overflow && pod.is_gated() && !is_urgent(pod, rules) && !must_follow {
            self.pass_over(pod, false, &Verdict::pending(SCHEDULERS_TURN));
            return None;
        }
        if !pod.is_gated() && !pod.is_unschedulable {
            return Some(other_gates(pod).unwrap_or_else(|| Verdict::pending(SCHEDULERS_TURN)));
        }
        if let Some(wait) = other_gates(pod).or_else(|| self.overflow_delay(&candidate).filter(|_| !pod.is_gated())) {
            return Some(wait);
        }
        let has_ties = self.snapshot.ties.contains_key(&pod.uid);
        let is_alike =
            pod.claims.is_empty() && !pod.has_device_claims() && !candidate.shape.has_hostname_rules && !has_ties;
        let template = (Arc::as_ptr(&pod.shape), pod.key.namespace.as_str(), pod.template_id(), pod.is_gated());
        let known = self
            .misfits
            .get(&template)
            .filter(|_| is_alike && rules.spec().pod_selector.is_none() && !pod.places_itself)
            .cloned();
        let verdict = if let Some(known) = known {
            known
        } else {
            let at_home = (strategy == Strategy::Overflow && pod.is_gated())
                .then(|| self.sites()[HOME].spot_for(&candidate))
                .flatten();
            if let Some(wait) = at_home.is_none().then(|| self.delay(&candidate)).flatten() {
                return Some(wait);
            }
            if let Some((site, spot)) = at_home.map(|spot| (HOME, spot)).or_else(|| self.spot_abroad(&candidate)) {
                self.sites()[site].take(&candidate, spot);
                let change = self.offer(&candidate, (site, spot), None);
                self.commit(vec![change]);
                return None;
            }
            self.misfit(&candidate, is_alike.then_some(template))
        };
        self.decision.watches_room = true;
        if must_follow {
            return Some(verdict);
        }
        self.pass_over(pod, strategy == Strategy::Remote, &verdict);
        None
    }

    fn misfit(&mut self, candidate: &Candidate<'a>, template: Option<Template<'a>>) -> Arc<Verdict> {
        let Candidate { pod, strategy, .. } = *candidate;
        // A gated pod is released first, so that home's scheduler may preempt at home.
        let sites = if pod.is_gated() { Vec::new() } else { self.sites_to_survey(candidate) };
        if let Some(preempting) = self.preempt(std::slice::from_ref(candidate), &sites) {
            return preempting;
        }
        let sites = self.survey(candidate);
        let is_stuck = (pod.is_unschedulable || strategy == Strategy::Remote) && !sites.is_empty();
        let cause = Cause::new(Reason::NoPeerFits, "No peer can take the pod now.");
        let verdict = Arc::new(Verdict { cause, sites, notice: if is_stuck { Notice::Warning } else { Notice::None } });
        self.misfits
            .extend(template.filter(|_| strategy != Strategy::Manual).map(|template| (template, verdict.clone())));
        verdict
    }

    fn survey(&mut self, candidate: &Candidate<'a>) -> Vec<String> {
        let mut lines = Vec::new();
        for site in self.sites_to_survey(candidate) {
            // Home's scheduler knows of rules that we do not count.
            let is_refused =
                site == HOME && candidate.pod.is_unschedulable && self.sites()[HOME].spot_for(candidate).is_some();
            lines.extend(if is_refused {
                vec!["home: its scheduler's Event says why not".to_owned()]
            } else {
                self.sites()[site].survey(candidate)
            });
        }
        lines.extend(self.snapshot.peers.is_empty().then(|| "there is no ForeignCluster".to_owned()));
        lines
    }
}

/// The verdict on a pod that no strategy places, unless it has chosen a virtual node that only we can bind it to.
fn left_alone(candidate: &Candidate) -> Option<Arc<Verdict>> {
    let Candidate { pod, shape, rules, snapshot, .. } = candidate;
    let mut nodes = snapshot.peers.iter().flat_map(|peer| &peer.nodes);
    if candidate.strategy != Strategy::Manual
        || (pod.is_unschedulable && shape.may_go_abroad() && nodes.any(|node| candidate.needs_our_binding(node)))
    {
        return None;
    }
    let why = match rules.spec().strategy {
        _ if shape.may_go_abroad() => {
            return Some(Verdict::pending(
                "The pod places itself by its own toleration, so only home's scheduler decides.",
            ));
        }
        Strategy::Manual => {
            format!("Its namespace's strategy is Manual, and it does not tolerate the taint {}", keys::VIRTUAL_NODE)
        }
        _ if pod.places_itself => format!("It has the annotation {}", keys::OWN_PLACEMENT),
        _ => "The podSelector of its namespace's NamespaceOffloading does not select it".to_owned(),
    };
    let is_news = pod.is_unschedulable && rules.spec().strategy != Strategy::Manual;
    let cause = Cause::new(Reason::StaysHome, format!("This pod is not offered to peers. {why}."));
    Some(Verdict::new(cause, if is_news { Notice::Warning } else { Notice::None }))
}
