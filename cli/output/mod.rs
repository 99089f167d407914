//! Standard output. Text from sellers and users passes through [`plain`] on its way to a terminal.

mod operation;
mod pages;
mod table;

use std::{
    borrow::Cow,
    fmt::{Display, Write as _},
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use adcp_ledger_api::Problem;
use adcp_ledger_core::Error;
use serde::Serialize;

pub use self::{
    operation::{state_style, time},
    pages::{Paging, Row, inert},
    table::{Cell, Table},
};

/// How a piece of text looks on a terminal.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Style {
    #[default]
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// Where a command's results go.
pub struct Output {
    /// Whether to print what the API would.
    pub json: bool,
    colour: bool,
    closed: AtomicBool,
}

impl Output {
    /// Standard output.
    pub fn new(json: bool) -> Self {
        Self { json, colour: !json && wants_colour(&io::stdout()), closed: AtomicBool::new(false) }
    }

    /// Writes bytes as they are. A reader that has left is no error: the command's work goes on.
    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.closed.store(true, Ordering::Relaxed);
                Ok(())
            }
            written => written,
        }
    }

    /// Whether the reader has left.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Writes text that is ours or has been made plain, and a newline.
    pub fn line(&self, text: impl Display) -> io::Result<()> {
        self.write(format!("{text}\n").as_bytes())
    }

    /// Writes a value as one line of JSON.
    pub fn json(&self, value: &impl Serialize) -> io::Result<()> {
        self.line(to_json(value)?)
    }

    /// Writes the value with `--json`, and else the sentence.
    pub fn either(&self, value: &impl Serialize, sentence: impl Display) -> io::Result<()> {
        if self.json { self.json(value) } else { self.line(plain(&sentence.to_string())) }
    }

    /// Any text, made plain and given a style.
    pub fn paint(&self, style: Style, text: &str) -> String {
        match plain(text) {
            text if self.colour && style != Style::Plain => format!("\x1b[{}m{text}\x1b[0m", style as u8),
            text => text.into(),
        }
    }
}

/// Writes a line for the person on standard error.
pub fn note(text: impl Display) {
    drop(writeln!(io::stderr(), "{}", plain(&text.to_string())));
}

/// The problem document that the API would send.
pub fn problem(error: &Error) -> Problem {
    error.clone().into()
}

/// An error for a person. A fault in the whole input needs no pointer.
pub fn describe(error: &Error) -> String {
    match error {
        Error::Invalid(all) if all.len() == 1 && all[0].pointer.is_empty() => all[0].message.clone(),
        _ => error.to_string(),
    }
}

/// A number and its noun.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Whether a stream is a terminal whose user has not asked for no colour.
pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    stream.is_terminal() && !is_dumb && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Text that cannot move the cursor, start a line or reverse what follows.
pub fn plain(text: &str) -> Cow<'_, str> {
    escape(text, |out, c| out.extend(c.escape_default()))
}

/// JSON on one line, with the characters that a terminal would act on as escapes.
pub fn to_json(value: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(value)?;
    let escaped = escape(&json, |out, c| match c {
        // Inside a string these are escaped already, so they are the white space of a raw value.
        '\n' | '\r' | '\t' => out.push(' '),
        _ => drop(write!(out, "\\u{:04x}", c as u32)),
    });
    Ok(escaped.into())
}

fn escape(text: &str, replace: impl Fn(&mut String, char)) -> Cow<'_, str> {
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(acts) {
        return text.into();
    }
    let mut out = String::with_capacity(text.len() + 16);
    text.chars().for_each(|c| if acts(c) { replace(&mut out, c) } else { out.push(c) });
    out.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\x1b[2J\u{9b}1m\r\n\u{202e}";

    #[test]
    fn control_characters_are_shown_and_not_obeyed() {
        assert_eq!(plain(HOSTILE), r"é\u{1b}[2J\u{9b}1m\r\n\u{202e}");
    }

    #[test]
    fn json_keeps_its_value_and_holds_no_control_character() {
        let json = to_json(&HOSTILE).unwrap();
        assert_eq!(plain(&json), json);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
