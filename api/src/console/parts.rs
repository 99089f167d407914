//! Small pieces that pages share.

use adcp_ledger_core::{Currency, Decimal, Money};
use jiff::Timestamp;
use maud::{Markup, Render, html};
use serde::{Deserialize, Serialize};
use url::form_urlencoded::{Serializer, byte_serialize};

pub(super) const HOME: &str = "/console";
pub(super) const LOGIN: &str = "/console/login";
pub(super) const APPROVALS: &str = "/console/approvals";
pub(super) const OPERATIONS: &str = "/console/operations";
pub(super) const MEDIA_BUYS: &str = "/console/media-buys";
pub(super) const MONEY: &str = "/console/money";
pub(super) const EVENTS: &str = "/console/events";
pub(super) const FREEZE: &str = "/console/freeze";

/// A seller's message can be megabytes. A page shows this much, and links to the whole.
const MAX_JSON_CHARS: usize = 20_000;

pub(super) fn link<'a>(path: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let query = Serializer::new(String::new()).extend_pairs(query).finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}

fn step(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

pub(super) fn operation_link(tenant: &str, id: &str) -> String {
    format!("{OPERATIONS}/{}/{}", step(tenant), step(id))
}

pub(super) fn media_buy_link(tenant: &str, seller: &str, id: &str) -> String {
    format!("{MEDIA_BUYS}/{}/{}/{}", step(tenant), step(seller), step(id))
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

/// An amount with its currency, or a word that nobody has named one.
pub(super) fn amount(amount: Decimal, currency: Option<Currency>) -> String {
    match currency {
        Some(currency) => Money::new(amount, currency).to_string(),
        None => format!("{amount:.2} (no currency given)"),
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

pub(super) fn pill(tone: &str, text: &str) -> Markup {
    html! { span.pill.(tone) { (text) } }
}

/// What an action led to. Only an outcome that the seller or the ledger has confirmed is "good".
#[derive(Serialize, Deserialize)]
pub(super) struct Notice {
    tone: String,
    text: String,
}

impl Notice {
    /// It must fit in a cookie.
    const MAX_CHARS: usize = 400;

    pub(super) fn new(tone: &str, text: impl AsRef<str>) -> Self {
        Self { tone: tone.into(), text: text.as_ref().chars().take(Self::MAX_CHARS).collect() }
    }
}

impl Render for Notice {
    fn render(&self) -> Markup {
        html! { p.banner.notice.(self.tone) role="status" { (self.text) } }
    }
}

pub(super) fn banner(tone: &str, content: Markup) -> Markup {
    html! { p.banner.(tone) role="alert" { (content) } }
}

pub(super) fn card(title: &str, aside: Markup, content: Markup) -> Markup {
    html! { section.card { header { h2 { (title) } .aside { (aside) } } (content) } }
}

/// A table under these headings. One that starts with `#` heads numbers, and a column with none is left out.
/// On a narrow screen each row is a block, in which every cell shows its heading.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
) -> Markup {
    let columns =
        || headings.iter().map(|heading| (heading.trim_start_matches('#'), heading.starts_with('#')));
    html! {
        table {
            thead { tr { @for (name, is_number) in columns() { @if !name.is_empty() { th.n[is_number] scope="col" { (name) } } } } }
            tbody {
                @for row in rows {
                    tr {
                        @for ((name, is_number), cell) in columns().zip(row) {
                            @if !name.is_empty() { td.n[is_number] data-label=(name) { div { (cell) } } }
                        }
                    }
                }
            }
        }
    }
}

/// Named values. One that is not known is left out.
pub(super) fn facts<const N: usize>(facts: [(&str, Option<Markup>); N]) -> Markup {
    html! { dl { @for (name, value) in facts { @if let Some(value) = value { div { dt { (name) } dd { (value) } } } } } }
}

/// How much of something is used. The figures must be written beside it.
pub(super) fn meter(tone: &str, share: f64) -> Markup {
    html! {
        svg.meter.(tone) width="100%" height="6" aria-hidden="true" {
            rect width="100%" height="6" rx="3" {}
            rect.used width=(format!("{:.1}%", 100.0 * share.clamp(0.0, 1.0))) height="6" rx="3" {}
        }
    }
}

pub(super) fn empty(text: &str) -> Markup {
    html! { p.empty { (text) } }
}

/// A value, or a dash.
pub(super) fn or_dash(value: Option<impl maud::Render>) -> Markup {
    html! { @match value { Some(value) => (value), None => span.faint { "–" } } }
}

/// JSON behind a disclosure. `whole` is where all of a long one can be had.
pub(super) fn json_block(
    summary: &str,
    value: &impl Serialize,
    whole: &str,
    footer: Option<Markup>,
) -> Markup {
    let compact = serde_json::to_string(value).unwrap_or_default();
    // Laying out a large document would take many times its size in memory.
    let small = Some(&compact).filter(|text| text.len() <= 10 * MAX_JSON_CHARS);
    let laid_out = small.and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
    let text = laid_out.map_or(compact, |value| format!("{value:#}"));
    let end = text.char_indices().nth(MAX_JSON_CHARS).map_or(text.len(), |(index, _)| index);
    html! {
        details {
            summary { (summary) }
            pre tabindex="0" { (text[..end]) }
            @if end < text.len() { p { "This is only its start. " a href=(whole) { "Open all of it" } } }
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
        let page = json_block("Evidence", &"é".repeat(2 * MAX_JSON_CHARS), "/", None).into_string();
        assert!(page.contains("only its start") && page.chars().count() < MAX_JSON_CHARS + 200);
    }
}
