//! Results go to standard output, and everything said along the way to standard error.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

#[derive(clap::Args)]
pub struct Preview {
    /// Print the objects instead of making them
    #[arg(long, value_name = "client", num_args = 0..=1, require_equals = true, default_missing_value = "client", value_parser = ["client"], hide_possible_values = true)]
    dry_run: Option<String>,
    /// The format for --dry-run [default: yaml]
    #[arg(long, short, value_enum, requires = "dry_run")]
    output: Option<Format>,
}

impl Preview {
    pub fn format(&self) -> Option<Format> {
        self.dry_run.as_ref().map(|_| self.output.unwrap_or(Format::Yaml))
    }
}

impl Format {
    pub fn render(self, value: &impl serde::Serialize) -> Result<String> {
        let value = &json!(value);
        Ok(match self {
            Self::Yaml => format!("---\n{}", serde_saphyr::to_string(value)?),
            Self::Json => format!("{value:#}\n"),
        })
    }

    pub fn print_objects(self, objects: &[impl serde::Serialize]) -> Result<()> {
        match self {
            Self::Yaml => objects.iter().try_for_each(|object| print(&self.render(object)?)),
            Self::Json => print(&self.render(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?),
        }
    }
}

pub fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Good,
    Waiting,
    Note,
    Warning,
    Bad,
}

pub fn is_coloured(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Messages may quote a peer, which must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n', " ")
}

impl Tone {
    pub fn paint(self, text: &str, coloured: bool) -> String {
        let colour = match self {
            Self::Good => 32,
            Self::Waiting | Self::Note => 36,
            Self::Warning => 33,
            Self::Bad => 31,
        };
        if coloured { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.to_owned() }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Good => "ok",
            Self::Waiting => "waiting",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Bad => "error",
        }
    }

    pub fn line(self, message: &str, coloured: bool) -> String {
        format!("{} {}\n", self.paint(&format!("{}:", self.word()), coloured), printable(message))
    }
}

pub fn say(tone: Tone, message: &str) {
    let mut stream = std::io::stderr();
    stream.write_all(tone.line(message, is_coloured(&stream)).as_bytes()).ok();
}
