//! Spaces out the replacements of a foreign pod that the peer keeps losing or rejecting.

use jiff::{SignedDuration, Timestamp};

/// This many losses in a series cause no pause, since a drain moves a pod once or twice.
const FREE_LOSSES: u32 = 2;
/// The pauses are in seconds.
const FIRST_PAUSE: i64 = 5;
const LONGEST_PAUSE: i64 = 300;
/// A replacement that lasts this long ends the series.
const PROBATION: SignedDuration = SignedDuration::from_mins(2);

/// A series of losses of one home pod's foreign pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    losses: u32,
    last_loss: Timestamp,
}

impl Backoff {
    pub fn after_loss(earlier: Option<Self>, now: Timestamp) -> Self {
        let before = earlier.filter(|earlier| now < earlier.ends()).map_or(0, |earlier| earlier.losses);
        Self { losses: before.saturating_add(1), last_loss: now }
    }

    /// When the next foreign pod may start, unless that is at once.
    pub fn retry_at(self) -> Option<Timestamp> {
        let doublings = self.losses.checked_sub(FREE_LOSSES + 1)?.min(8);
        let pause = LONGEST_PAUSE.min(FIRST_PAUSE * 2_i64.pow(doublings));
        Some(self.last_loss + SignedDuration::from_secs(pause))
    }

    /// When the series ends, unless another pod is lost before.
    pub fn ends(self) -> Timestamp {
        self.retry_at().unwrap_or(self.last_loss) + PROBATION
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::at;

    #[test]
    fn pauses_double_up_to_five_minutes_and_a_lasting_pod_ends_them() {
        let series: Vec<_> = std::iter::successors(Some(Backoff::after_loss(None, at(0))), |last| {
            Some(Backoff::after_loss(Some(*last), at(0)))
        })
        .take(10)
        .collect();
        let pauses: Vec<_> = series.iter().map(|backoff| backoff.retry_at().map_or(0, Timestamp::as_second)).collect();
        assert_eq!(pauses, [0, 0, 5, 10, 20, 40, 80, 160, 300, 300]);
        assert_eq!(Backoff::after_loss(Some(series[9]), at(420)).retry_at(), None);
    }
}
