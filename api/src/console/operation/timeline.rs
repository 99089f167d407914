//! Who said what, and when.

use adcp_ledger_core::HistoryItem;
use maud::{Markup, html};

use crate::console::{
    parts::{json_block, or_dash},
    words::{state_pill, tone},
};

/// A history item's source, in words.
fn channel(source: &str) -> &str {
    match source {
        "caller" => "The caller",
        "ledger" => "The ledger",
        "operator" => "By hand",
        "direct" => "The seller's reply",
        "callback" => "The seller's callback",
        "poll" => "The seller's answer to a poll",
        "resume" => "The seller's reply to our answer",
        "readback" => "The seller's list of media buys",
        newer => newer,
    }
}

pub(super) fn timeline(history: &[HistoryItem]) -> Markup {
    let day = |item: &HistoryItem| item.at.strftime("%Y-%m-%d").to_string();
    html! {
        ol.timeline {
            @for (index, item) in history.iter().enumerate() {
                @let before = history[..index].last();
                // The state is that after the whole commit, so it goes on the commit's last item.
                @let ends_commit = history.get(index + 1).is_none_or(|next| next.version != item.version);
                @let state_before = history[..index].iter().rfind(|it| it.version != item.version).map(|it| &it.state);
                @let moves = ends_commit && state_before != Some(&item.state);
                li.(if item.kind == "dispute" { "bad" } else if moves { tone(&item.state) } else { "" }) {
                    time datetime=(item.at) title=(item.at) {
                        (item.at.strftime("%H:%M:%S"))
                        @if before.map(day) != Some(day(item)) { small { (day(item)) } }
                    }
                    div {
                        p { (item.note) @if moves { " " (state_pill(&item.state)) } }
                        p.hint { (channel(&item.source)) @if let Some(actor) = &item.actor { " · " bdi { (actor) } } }
                        @if let Some(detail) = &item.detail { blockquote { (detail) } }
                        @if let Some(evidence) = &item.evidence {
                            @let digest = Some(html! {
                                @if let Some(label) = &item.label { "Its envelope said " code { (label) } ". " }
                                "SHA-256 of the exact bytes: " code { (or_dash(item.evidence_sha256.as_ref())) }
                            });
                            (json_block("Evidence", evidence, "?show=history", digest))
                        }
                    }
                }
            }
        }
    }
}
