//! Sets up the process's log.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

/// How each line of the log is written.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn install(format: Format, level: LevelFilter) {
    // Libraries stay quiet at every level: kube logs whole response bodies, Secrets included.
    let ours = Targets::new().with_target("spillway", level);
    let output = fmt::layer().with_target(false).with_ansi(false).with_writer(std::io::stderr);
    let output = match format {
        Format::Text => output.boxed(),
        Format::Json => output.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(output.with_filter(ours)).init();
}

/// Ends the process at any panic, since a daemon with a dead task would look healthy and do nothing.
pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::exit(101);
    }));
}
