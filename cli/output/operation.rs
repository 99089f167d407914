//! One operation and its history, for a person.

use std::io;

use adcp_ledger_core::{HistoryItem, OperationView, Reason, State, Stop};
use jiff::Timestamp;

use super::{Cell, Output, Style, Table};

/// A time to the second, in UTC.
pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

/// Green for done, red for not done, yellow where a person is needed.
pub fn state_style(state: &str) -> Style {
    match State::parse(state) {
        Some(State::Completed) => Style::Green,
        Some(State::Failed | State::Rejected | State::Canceled) => Style::Red,
        Some(State::NeedsReview | State::InputRequired | State::AuthRequired) => Style::Yellow,
        _ => Style::Cyan,
    }
}

impl Output {
    /// Prints an operation.
    pub fn operation(&self, op: &OperationView) -> io::Result<()> {
        if self.json {
            return self.json(op);
        }
        let (mut table, is_waiting) = (Table::default(), op.reason_code == Some(Reason::AwaitingApproval));
        table.field("operation", Some(Cell::styled(Style::Bold, &op.id)));
        table.field("state", Some(Cell::styled(state_style(&op.state), &op.state)));
        let dispute = "the seller has contradicted this outcome: read its history, then resolve it";
        table.field("disputed", op.disputed.then(|| Cell::styled(Style::Yellow, dispute)));
        table.field("evidence", op.dispute_evidence.as_ref());
        table.field("reason", op.reason.as_ref());
        let stopped = op.pending_stop.map(|stop| if stop == Stop::Cancel { "canceled" } else { "paused" });
        table.field("stop", stopped.map(|stopped| format!("its buy will be {stopped} as soon as it exists")));
        table.field("waits for", op.waiting_for.as_ref());
        table.field(
            "commitment",
            op.commitment.map(|money| money.to_string()).or(is_waiting.then(|| "unknown".into())),
        );
        let counted = op.counted.filter(|counted| Some(*counted) != op.commitment);
        table.field("counted", counted.map(|money| money.to_string()));
        table.field("media buy", op.media_buy_id.as_ref());
        table.field("other buys", Some(op.other_media_buy_ids.join(", ")).filter(|ids| !ids.is_empty()));
        let error = op.error.as_ref().map(|error| format!("{}  {}", error.code(), error.message()));
        table.field(if op.settled { "error" } else { "last error" }, error);
        if let Some(pause) = &op.pause {
            table.field(
                "pause",
                Some(format!("number {}, until {}", pause.generation, time(pause.expires_at))),
            );
            table.field("question", pause.question.as_ref());
            table.field("details", pause.details.as_ref().map(ToString::to_string));
            table.field("not resumable", pause.reason.as_ref());
        }
        table.field("tool", Some(&op.tool));
        table.field("seller", Some(&op.seller));
        table.field("tenant", Some(&op.tenant));
        let account = op.account.as_ref();
        table
            .field("account", account.map(|it| it["account_id"].as_str().map_or(it.to_string(), Into::into)));
        table.field("natural key", Some(&op.natural_key));
        table.field("purchase order", op.purchase_order_ref.as_ref());
        table.field("seller task", op.seller_task_id.as_ref());
        table.field("attempts", Some(op.attempts.to_string()));
        table.field("created", Some(format!("{} by {}", time(op.created_at), op.principal)));
        table.field("settled", op.settled_at.map(time));
        table.field("source", op.source.map(|source| source.as_str()));
        table.field("next look", op.next_due_at.filter(|_| op.frozen_request.is_none()).map(time));
        for refused in &op.refused_callbacks {
            let text =
                format!("{} for {}, the last at {}", refused.count, refused.reason, time(refused.last_at));
            table.field("refused callbacks", Some(text));
        }
        table.field("request", op.request.as_ref().filter(|_| is_waiting).map(ToString::to_string));
        table.field("frozen request", op.frozen_request.as_ref().map(|request| request.get()));
        table.print(self)
    }

    /// Prints a history, with the sellers' messages if `evidence` is set.
    pub fn history(&self, items: &[HistoryItem], evidence: bool) -> io::Result<()> {
        if self.json {
            return self.json(&serde_json::json!({ "items": items }));
        }
        let mut table = Table::new(&["TIME", "SOURCE", "STATE", "WHAT HAPPENED"]);
        for item in items {
            let mut what = item.note.clone();
            what.extend(item.detail.iter().map(|detail| format!(" {detail}")));
            what.extend(item.actor.iter().map(|actor| format!(" ({actor})")));
            let state = Cell::styled(state_style(&item.state), &item.state);
            table.row([format!("{:.3}", item.at).into(), (&item.source).into(), state, what.into()]);
            if let Some(message) = item.evidence.as_ref().filter(|_| evidence) {
                table.row(["".into(), "".into(), "".into(), Cell::styled(Style::Dim, &message.to_string())]);
            }
        }
        table.print(self)
    }
}
