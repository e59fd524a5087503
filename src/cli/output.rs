//! Results go to standard output, and everything said along the way to standard error.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

/// These flags make a command print its objects, and change nothing.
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
    /// Gives `None` unless this is a dry run.
    pub fn format(&self) -> Option<Format> {
        self.dry_run.as_ref().map(|_| self.output.unwrap_or(Format::Yaml))
    }
}

impl Format {
    pub fn render(self, value: &impl serde::Serialize) -> Result<String> {
        let value = &json!(value);
        if self == Self::Json {
            return Ok(escaped_json(value));
        }
        let yaml = serde_saphyr::to_string(value)?;
        // If the YAML has an unescaped control character, JSON is printed instead, since JSON is valid YAML.
        let document = if yaml.contains(drives_a_terminal) { escaped_json(value) } else { yaml };
        Ok(format!("---\n{document}"))
    }

    pub fn print_objects(self, objects: &[impl serde::Serialize]) -> Result<()> {
        match self {
            Self::Yaml => {
                for object in objects {
                    print(&self.render(object)?)?;
                }
                Ok(())
            }
            Self::Json => print(&self.render(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?),
        }
    }
}

/// JSON itself escapes only the lowest of the control characters.
fn escaped_json(value: &serde_json::Value) -> String {
    let mut escaped = String::new();
    for character in format!("{value:#}\n").chars() {
        if drives_a_terminal(character) {
            let escape = format!("\\u{:04x}", u32::from(character));
            escaped.push_str(&escape);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

pub fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// Prints the steps that a dry run would take.
pub fn print_steps(steps: &[String]) -> Result<()> {
    print(&steps.iter().map(|step| format!("would {}\n", one_line(step))).collect::<String>())
}

/// Gives the length of a column's longest cell.
pub fn column_width<'a>(cells: impl IntoIterator<Item = &'a String>) -> usize {
    cells.into_iter().map(String::len).max().unwrap_or(0)
}

/// A message's tone decides its first word and its colour.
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

/// A terminal acts on control characters, and on those that reorder or break a line. The newline is allowed.
fn drives_a_terminal(character: char) -> bool {
    let reorders =
        matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || (character.is_control() && character != '\n')
}

/// Messages may quote a peer, which must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(drives_a_terminal, " ")
}

/// Makes text fit for a row of a table, where a peer's newline would start a row of its own.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', " ")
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

    /// Formats a message. Its lines after the first are indented, so that none looks like a message of its own.
    pub fn line(self, message: &str, coloured: bool) -> String {
        let label = self.paint(&format!("{}:", self.word()), coloured);
        let indented = printable(message).replace('\n', "\n  ");
        format!("{label} {indented}\n")
    }
}

/// Writes a message to standard error.
pub fn say(tone: Tone, message: &str) {
    let mut stream = std::io::stderr();
    stream.write_all(tone.line(message, is_coloured(&stream)).as_bytes()).ok();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::yaml;

    #[test]
    fn no_format_lets_text_drive_a_terminal() {
        for character in ['\x1b', '\r', '\x7f', '\u{9b}', '\u{202e}'] {
            for text in [format!("a{character}b"), format!("a\n{character}b\nok: c\n")] {
                let value = json!({&text: &text});
                for format in [Format::Json, Format::Yaml] {
                    let rendered = format.render(&value).unwrap();
                    assert!(!rendered.contains(character), "{rendered:?}");
                    assert_eq!(yaml(&rendered), value);
                }
                let said = Tone::Warning.line(&text, false);
                assert!(!said.contains(character) && !said.contains("\nok"), "{said:?}");
                assert!(!one_line(&text).contains([character, '\n']));
            }
        }
    }
}
