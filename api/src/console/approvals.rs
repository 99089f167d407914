//! The queue of decisions that wait for a person: our own approvals, sellers' questions, and held orders.

use adcp_ledger_core::{Error, Filter, OperationView, Reason, State, Tenants};
use maud::{Markup, html};

use super::{
    layout::Page,
    operation::Action,
    operations::{commitment, name},
    parts::{card, empty, or_dash, relative, table},
    session::Visit,
    words,
};

const MAX_ROWS: usize = Filter::DEFAULT_LIMIT;

async fn questions(visit: &Visit, tenants: &Tenants) -> Result<Vec<OperationView>, Error> {
    let mut questions = Vec::new();
    for state in [State::InputRequired, State::AuthRequired] {
        let filter = Filter { state: Some(state), ..Filter::default() };
        questions.extend(visit.app.ledger.queries().list(tenants, &filter).await?.items);
    }
    Ok(questions)
}

pub(super) async fn page(visit: Visit) -> Page {
    let (queries, tenants) = (visit.app.ledger.queries(), visit.auth.tenants()?);
    let (approvals, questions, held) = tokio::try_join!(
        queries.waiting(&tenants, Reason::AwaitingApproval, MAX_ROWS),
        questions(&visit, &tenants),
        queries.waiting(&tenants, Reason::Held, MAX_ROWS),
    )?;
    let queues = [
        (
            "Waiting for approval",
            approvals,
            [Action::Approve, Action::Decline],
            "No order waits for approval.",
        ),
        ("Sellers' questions", questions, [Action::Answer, Action::Refuse], "No seller waits for an answer."),
        ("Held", held, [Action::Send, Action::Cancel], "No order is held."),
    ];
    let content = html! {
        .heading { h1 { "Approvals" } }
        @for (title, operations, actions, none) in &queues {
            @let aside = html! { @if operations.len() >= MAX_ROWS { "More will show as these are decided" } };
            (card(title, aside, if operations.is_empty() { empty(none) } else { queue(&visit, operations, *actions) }))
        }
    };
    Ok(visit.live_page("Approvals", Some(30), content))
}

fn queue(visit: &Visit, operations: &[OperationView], actions: [Action; 2]) -> Markup {
    let row = |it: &OperationView| {
        let offers = html! { @for action in actions { (action.offer(visit, it)) } };
        let why_not = match it.reason_code {
            Some(reason) if it.pause.is_some() => words::reason(reason).0,
            _ if it.pause.as_ref().is_some_and(|pause| !pause.resumable) => "Answer it at the seller",
            _ => "Someone else must decide",
        };
        [
            html! {
                (name(it))
                @if let Some(pause) = &it.pause {
                    p.clamp { "Question " (pause.generation) @if let Some(words) = &pause.question { ": " q { (words) } } }
                }
            },
            or_dash(commitment(it).map(|money| money.to_string())),
            html! { (it.tenant) },
            html! { (it.seller) },
            html! { (it.principal) small { (relative(it.created_at)) } },
            html! { @if offers.0.is_empty() { span.faint { (why_not) } } @else { .buttons.small { (offers) } } },
        ]
    };
    table(
        ["Order", "#Amount", visit.tenant_heading(), "Seller", "Ordered by", "Decision"],
        operations.iter().map(row),
    )
}
