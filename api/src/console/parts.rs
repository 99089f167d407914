//! Small pieces that pages share.

use adcp_ledger_core::{OperationView, State};
use jiff::Timestamp;
use maud::{Markup, html};
use serde::Serialize;
use url::form_urlencoded::{Serializer, byte_serialize};

/// A seller's message can be megabytes. The API has the whole of it.
const MAX_JSON_CHARS: usize = 20_000;

pub(super) fn link<'a>(path: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let query = Serializer::new(String::new()).extend_pairs(query).finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}

pub(super) fn operation_link(tenant: &str, id: &str) -> String {
    let step = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
    format!("/console/operations/{}/{}", step(tenant), step(id))
}

/// An error's text, or a state's name, as it starts a line.
pub(super) fn capitalized(text: &str) -> String {
    let mut rest = text.chars();
    rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).collect()
}

pub(super) fn sentence(text: &str) -> String {
    capitalized(text.trim_end_matches('.')) + "."
}

/// A number with its thousands set apart.
pub(super) fn number(n: u64) -> String {
    match n {
        ..1000 => n.to_string(),
        _ => format!("{},{:03}", number(n / 1000), n % 1000),
    }
}

/// A length of time, in its one or two largest units.
pub(super) fn span(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds} s"),
        60..3600 => format!("{} min", seconds / 60),
        3600..86400 => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{} d {} h", seconds / 86400, seconds % 86400 / 3600),
    }
}

pub(super) fn seconds_between(earlier: Timestamp, later: Timestamp) -> u64 {
    later.duration_since(earlier).as_secs().max(0).unsigned_abs()
}

pub(super) fn utc(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// How long ago or how soon, with the exact time on hover.
pub(super) fn relative(time: Timestamp) -> Markup {
    let now = Timestamp::now();
    html! {
        time datetime=(time) title=(utc(time)) {
            @if time > now { "in " (span(seconds_between(now, time))) } @else { (span(seconds_between(time, now))) " ago" }
        }
    }
}

/// The colour of a state. Its name is always shown beside it.
pub(super) fn tone(state: &str) -> &'static str {
    match State::parse(state) {
        Some(State::Completed) => "good",
        Some(State::NeedsReview | State::DispatchUncertain | State::TerminalResultPending) | None => "warn",
        Some(State::InputRequired | State::AuthRequired) => "ask",
        Some(State::Failed | State::Rejected | State::Canceled) => "plain",
        Some(State::Staged | State::Dispatching | State::Submitted | State::Working) => "busy",
    }
}

pub(super) fn pill(tone: &str, text: &str) -> Markup {
    html! { span.pill.(tone) { (text) } }
}

pub(super) fn state_pill(state: &str) -> Markup {
    pill(tone(state), state)
}

pub(super) fn standing(operation: &OperationView) -> Markup {
    html! { (state_pill(&operation.state)) @if operation.disputed { " " (pill("bad", "disputed")) } }
}

pub(super) fn banner(tone: &str, content: Markup) -> Markup {
    html! { p.banner.(tone) role=(if tone == "good" { "status" } else { "alert" }) { (content) } }
}

pub(super) fn card(title: &str, aside: Markup, content: Markup) -> Markup {
    html! { section.card { header { h2 { (title) } .aside { (aside) } } (content) } }
}

/// A table under these headings. One that starts with `#` heads numbers, and an empty one is left out.
pub(super) fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        .scroll { table {
            thead { tr {
                @for heading in headings.iter().filter(|heading| !heading.is_empty()) {
                    th.n[heading.starts_with('#')] scope="col" { (heading.trim_start_matches('#')) }
                }
            } }
            tbody { (rows) }
        } }
    }
}

pub(super) fn empty(text: &str) -> Markup {
    html! { p.empty { (text) } }
}

/// A value, or a dash.
pub(super) fn or_dash(value: Option<impl maud::Render>) -> Markup {
    html! { @match value { Some(value) => (value), None => span.faint { "–" } } }
}

/// JSON behind a disclosure.
pub(super) fn json_block(summary: &str, value: &impl Serialize, footer: Option<Markup>) -> Markup {
    let value =
        serde_json::to_string(value).and_then(|text| serde_json::from_str::<serde_json::Value>(&text));
    let text = format!("{:#}", value.unwrap_or_default());
    let end = text.char_indices().nth(MAX_JSON_CHARS).map_or(text.len(), |(index, _)| index);
    html! {
        details {
            summary { (summary) }
            pre tabindex="0" { (text[..end]) }
            @if end < text.len() { p.hint { "It is cut short here. The API gives all of it." } }
            @if let Some(footer) = footer { p.hint { (footer) } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_spans_read_at_a_glance() {
        assert_eq!([0, 999, 1000, 12_000_045].map(number), ["0", "999", "1,000", "12,000,045"]);
        assert_eq!([59, 60, 3725, 90_000].map(span), ["59 s", "1 min", "1 h 2 min", "1 d 1 h"]);
    }

    #[test]
    fn long_json_is_cut_between_characters() {
        let page = json_block("Evidence", &"é".repeat(2 * MAX_JSON_CHARS), None).into_string();
        assert!(page.contains("cut short") && page.chars().count() < MAX_JSON_CHARS + 200);
    }
}
