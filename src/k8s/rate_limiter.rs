//! A rate limit that allows a burst.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A token bucket that holds `burst` tokens, and gains one in each `interval`.
pub struct RateLimiter {
    interval: Duration,
    burst: u32,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, full_at: Mutex::new(Instant::now()) }
    }

    /// Takes a token, and waits for it if the bucket is empty.
    pub async fn acquire(&self) {
        self.acquire_at(self.interval).await;
    }

    /// Like `acquire`, for a rate that may change.
    pub async fn acquire_at(&self, interval: Duration) {
        let wait = {
            let mut full_at = self.full_at.lock();
            let now = Instant::now();
            *full_at = (*full_at).max(now) + interval;
            let time_to_fill = *full_at - now;
            time_to_fill.saturating_sub(interval * self.burst)
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_and_the_rest_is_spaced() {
        let (limiter, start) = (RateLimiter::new(Duration::from_secs(1), 3), Instant::now());
        let mut seconds = Vec::new();
        for _ in 0..6 {
            limiter.acquire().await;
            seconds.push(start.elapsed().as_secs());
        }
        assert_eq!(seconds, [0, 0, 0, 1, 2, 3]);
    }
}
