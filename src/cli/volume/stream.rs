//! Carries the archive from one helper to the other, through home's API and this command.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio_tungstenite::tungstenite::Message;

use super::one_line;
use crate::cli::output::{Tone, say};
use crate::k8s::Cluster;
use crate::k8s::websocket::WebSocket;
use crate::volume_copy::Report;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const LONGEST_LINE: usize = 16 << 10;

/// The way between the helpers failed, which another try may mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Interrupted(pub String);

enum Output {
    Data(Bytes),
    Report(Report),
}

/// One helper's process.
struct Process<'a> {
    pod: &'a str,
    messages: SplitStream<WebSocket>,
    line: Vec<u8>,
}

impl<'a> Process<'a> {
    async fn start(
        api: &Cluster,
        namespace: &str,
        pod: &'a str,
        arguments: &[&str],
    ) -> Result<(Self, SplitSink<WebSocket, Message>)> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(["/bin/spillway", "volume", "helper"].iter().chain(arguments).map(|word| ("command", word)));
        let stream = if arguments[0] == "send" { "stdout" } else { "stdin" };
        let path = format!(
            "{}?{}&{stream}=true&stderr=true",
            api.namespaced::<Pod>(namespace).path(pod, "exec")?,
            query.finish()
        );
        // API servers pass version 4 through as it is, while they translate version 5 to SPDY, which is slower.
        let socket = api.websocket(&path, "v4.channel.k8s.io").await.map_err(|error| match error.code() {
            Some(401 | 403) => anyhow!("cannot exec into {pod}: {}", one_line(&error.to_string())),
            _ => Interrupted(format!("cannot exec into {pod}: {}", one_line(&error.to_string()))).into(),
        })?;
        let (sink, messages) = socket.split();
        Ok((Self { pod, messages, line: Vec::new() }, sink))
    }

    /// `None` once the stream has ended.
    async fn next(&mut self) -> Result<Option<Output>> {
        loop {
            if let Some(end) = self.line.iter().position(|byte| *byte == b'\n').or(self
                .line
                .len()
                .checked_sub(LONGEST_LINE)
                .map(|_| LONGEST_LINE - 1))
            {
                let line: Vec<_> = self.line.drain(..=end).collect();
                let fault = |_| {
                    anyhow!(
                        "{} says: {}",
                        self.pod,
                        one_line(String::from_utf8_lossy(&line).trim().trim_start_matches("error: "))
                    )
                };
                return serde_json::from_slice(&line).map(|report| Some(Output::Report(report))).map_err(fault);
            }
            match self.messages.next().await {
                Some(Ok(Message::Binary(message))) => match message.split_first() {
                    Some((&STDOUT, _)) => return Ok(Some(Output::Data(message.slice(1..)))),
                    Some((&STDERR, text)) => self.line.extend_from_slice(text),
                    _ => {}
                },
                Some(Ok(Message::Close(_)) | Err(_)) | None => return Ok(None),
                Some(Ok(_)) => {}
            }
        }
    }

    fn lost(&self) -> anyhow::Error {
        Interrupted(format!("the stream of {} broke", self.pod)).into()
    }
}

struct Display {
    shown: Instant,
    period: Duration,
}

impl Display {
    fn show(&mut self, step: &str, done: u64, total: u64) {
        if self.shown.elapsed() > self.period {
            let share = (total > 0)
                .then(|| format!(" of about {} ({}%)", mebibytes(total), (done.saturating_mul(100) / total).min(100)));
            say(Tone::Waiting, &format!("{step}: {}{}.", mebibytes(done), share.unwrap_or_default()));
            self.shown = Instant::now();
        }
    }
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// Gives the receiver's last report. `silence` is how long neither helper may be heard from.
pub async fn transfer(api: &Cluster, namespace: &str, [from, to]: [&str; 2], silence: Duration) -> Result<Report> {
    let period = Duration::from_secs(if std::io::stderr().is_terminal() { 1 } else { 5 });
    let (heard, display) = (Mutex::new(Instant::now()), Mutex::new(Display { shown: Instant::now(), period }));
    let copy = async {
        let (mut receiver, mut input) = Process::start(api, namespace, to, &["receive"]).await?;
        let Some(Output::Report(Report::Ready { pieces })) = receiver.next().await? else {
            return Err(receiver.lost());
        };
        if (1..u64::MAX).contains(&pieces) {
            say(Tone::Note, "Going on where the last try stopped.");
        }
        let (mut sender, _idle) = Process::start(api, namespace, from, &["send", &pieces.to_string()]).await?;
        let send = async {
            let mut is_whole = false;
            while let Some(output) = sender.next().await? {
                *heard.lock() = Instant::now();
                match output {
                    // The receiver's own words say more than that it no longer listens.
                    Output::Data(data) if input.send(Message::binary([&[STDIN], &*data].concat())).await.is_err() => {
                        return std::future::pending().await;
                    }
                    Output::Report(Report::Progress { done, total }) => display.lock().show("Copying", done, total),
                    Output::Report(Report::Sent { skipped })
                        if !std::mem::replace(&mut is_whole, true) && skipped > 0 =>
                    {
                        say(Tone::Warning, &format!("{skipped} sockets and device files are not copied."));
                    }
                    _ => {}
                }
            }
            if is_whole { std::future::pending().await } else { Err(sender.lost()) }
        };
        let receive = async {
            loop {
                match receiver.next().await?.with_context(|| Interrupted(format!("the stream of {to} broke")))? {
                    Output::Report(Report::Progress { done, total }) => display.lock().show("Verifying", done, total),
                    Output::Report(last @ (Report::Verified { .. } | Report::Mismatch)) => return Ok(last),
                    _ => {}
                }
                *heard.lock() = Instant::now();
            }
        };
        tokio::select! {
            outcome = send => outcome,
            outcome = receive => outcome,
        }
    };
    let stall = async {
        while silence.is_zero() || heard.lock().elapsed() < silence {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        outcome = copy => outcome,
        () = stall => Err(Interrupted(format!("nothing has moved for {} s", silence.as_secs())).into()),
    }
}
