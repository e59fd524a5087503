//! The members of a group are held behind their gates until all are on the peer, and then released together.
//!
//! *Assembly* is that wait. A group's `together` is how many members placement sent at once, and its `cohort` is an ID
//! that those members share.

use crate::model::pod::Phase;
use crate::model::pod::home::HomePod;

/// A group of which some members have yet to reach the peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assembly {
    /// Every member that is bound has its foreign pod, and the rest may never come.
    pub lacks_only_unbound: bool,
}

/// How far a member's foreign pod has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Absent,
    Gated,
    Released,
}

impl Assembly {
    /// What the pod still waits for, or `None` if it may start. `members` are its group's pods on the peer, itself
    /// included.
    pub fn of<'a>(home: &HomePod, members: impl Iterator<Item = (&'a HomePod, Progress)>) -> Option<Self> {
        let group = home.group.as_ref().filter(|group| group.together > 1 && !home.ready)?;
        let mut arrived = 0;
        let mut lacks_only_unbound = true;
        for (member, progress) in members {
            if member.is_ending() {
                // A member can run to its end before a slower one is released. An earlier run has another cohort.
                let is_of_this_run =
                    group.cohort.is_none() || member.group.as_ref().is_some_and(|its| its.cohort == group.cohort);
                let has_run = progress == Progress::Released || member.phase == Phase::Succeeded;
                if is_of_this_run && has_run {
                    arrived += 1;
                }
            } else if progress == Progress::Released {
                return None;
            } else {
                arrived += 1;
                if progress == Progress::Absent {
                    lacks_only_unbound = false;
                }
            }
        }
        let is_complete = lacks_only_unbound && arrived >= group.together;
        if is_complete { None } else { Some(Self { lacks_only_unbound }) }
    }
}

#[cfg(test)]
mod tests {
    use super::Progress::{Absent, Gated, Released};
    use super::*;
    use crate::fixtures::{home_pod, project};
    use crate::model::pod::offer::PlacedGroup;

    fn member(patch: &str, cohort: Option<&str>) -> HomePod {
        let group = PlacedGroup { name: "job".into(), size: Some(2), together: 2, cohort: cohort.map(Into::into) };
        let mut pod = project::<HomePod>(&home_pod(patch));
        pod.group = Some(Box::new(group));
        pod
    }

    #[test]
    fn a_member_waits_for_those_that_are_still_to_come_and_not_for_those_that_have_run() {
        let [pending, succeeded, failed] =
            ["Pending", "Succeeded", "Failed"].map(|phase| format!("status: {{phase: {phase}}}"));
        let deleting = "metadata: {deletionTimestamp: '2026-01-01T00:00:00Z'}".to_owned();
        let (first, earlier, follower) = (Some("first"), Some("earlier"), None);
        for (own, other, cohort, progress, lacks_only_unbound) in [
            (first, &pending, first, Absent, Some(false)),
            (first, &pending, first, Gated, None),
            (first, &pending, first, Released, None),
            (first, &succeeded, first, Released, None),
            (first, &succeeded, first, Absent, None),
            (first, &failed, first, Released, None),
            (first, &deleting, first, Released, None),
            (follower, &succeeded, first, Released, None),
            (first, &failed, first, Absent, Some(true)),
            (first, &deleting, first, Gated, Some(true)),
            (first, &succeeded, earlier, Released, Some(true)),
        ] {
            let (home, fellow) = (member(&pending, own), member(other, cohort));
            assert_eq!(
                Assembly::of(&home, [(&home, Gated), (&fellow, progress)].into_iter()),
                lacks_only_unbound.map(|lacks_only_unbound| Assembly { lacks_only_unbound }),
                "{own:?} beside {other} of {cohort:?}, {progress:?}"
            );
        }
    }
}
