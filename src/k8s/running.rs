//! Futures that run within one task, each of which is polled only when it was woken itself.

use std::future::{Pending, pending};

use futures::StreamExt;
use futures::future::Either;
use futures::stream::FuturesUnordered;

/// A `FuturesUnordered` wakes its task again whenever it has polled all that it holds, which with one future is every
/// time. Tokio then wakes another thread for nothing. So this set also holds a future that is never woken.
pub struct Running<F: Future>(FuturesUnordered<Either<F, Pending<F::Output>>>);

impl<F: Future> Default for Running<F> {
    fn default() -> Self {
        Self(FuturesUnordered::from_iter([Either::Right(pending())]))
    }
}

impl<F: Future> Running<F> {
    pub fn push(&mut self, future: F) {
        self.0.push(Either::Left(future));
    }

    pub fn count(&self) -> usize {
        self.0.len() - 1
    }

    /// The output of the next future that ends. While none runs, this waits for ever.
    pub async fn next_output(&mut self) -> F::Output {
        self.0.select_next_some().await
    }
}

/// Keeps a future from being polled each time that another one in the same `join!` is woken.
pub fn undisturbed<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let mut running = Running::default();
    // The future is boxed, since the set holds room for several.
    running.push(Box::pin(future));
    async move { running.next_output().await }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::poll_fn;
    use std::pin::pin;
    use std::task::Poll;
    use std::time::Duration;

    use tokio::time::sleep;

    use super::*;

    /// How often the future is polled until it ends.
    async fn polls_of(future: impl Future<Output = ()>) -> u32 {
        let mut future = pin!(future);
        let polls = Cell::new(0);
        poll_fn(|context| {
            polls.set(polls.get() + 1);
            future.as_mut().poll(context).map(|()| polls.get())
        })
        .await
    }

    async fn wait_ten_times() {
        for _ in 0..10 {
            sleep(Duration::from_secs(1)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_future_that_waits_does_not_wake_its_task() {
        let alone = polls_of(wait_ten_times()).await;
        // The one further poll follows the first, in which the future that is never woken has its turn too.
        assert_eq!(polls_of(undisturbed(wait_ten_times())).await, alone + 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_future_is_not_polled_for_another() {
        let polls = Cell::new(0);
        let idle = poll_fn(|_| {
            polls.set(polls.get() + 1);
            Poll::<()>::Pending
        });
        tokio::select! {
            biased;
            () = undisturbed(idle) => {}
            () = wait_ten_times() => {}
        }
        assert_eq!(polls.get(), 1);
    }
}
