//! One operation: the answer first, beside what it buys. Then the timeline with its evidence, and the details.

mod act;
mod action;
mod answer;
mod ask;
mod order;
mod timeline;

use adcp_ledger_core::{
    Caller, Error, Filter, HistoryItem, MediaBuy, OperationView, Reason, State, Stop, Tenants,
};
use axum::{http::StatusCode, response::Response};
use jiff::Timestamp;
use maud::{Markup, html};

pub(super) use self::{act::act, action::Action};
use super::{
    form::Form,
    layout::{Failure, Page},
    media_buys, operations,
    parts::{
        Notice, OPERATIONS, card, facts, json_block, link, media_buy_link, number, operation_link, relative,
        seconds_between, table, utc,
    },
    session::Visit,
    words::{self, is_purchase, standing},
};
use crate::{problem::json, query::Steps};

const MAX_RELATED: usize = 10;

/// All that the page says of an operation.
struct Story {
    operation: OperationView,
    history: Vec<HistoryItem>,
    /// The others under its natural key, newest first. Those of a purchase are purchases.
    related: Vec<OperationView>,
    has_more_related: bool,
    buy: Option<MediaBuy>,
}

impl Story {
    async fn read(visit: &Visit, caller: &Caller, id: &str) -> Result<Self, Error> {
        let ledger = &visit.app.ledger;
        // The history is read first, so that a form never claims to have shown more than it did.
        let history = ledger.queries().history(caller, id).await?;
        let operation = ledger.get(caller, id).await?;
        let same_key = Filter {
            natural_key: Some(operation.natural_key.clone()),
            purchases: is_purchase(&operation),
            limit: Some(MAX_RELATED),
            ..Filter::default()
        };
        let mut related = ledger.queries().list(&Tenants::one(&caller.tenant), &same_key).await?;
        related.items.retain(|it| it.id != id);
        let buy = match &operation.media_buy_id {
            Some(buy) => match ledger.media_buy(caller, &operation.seller, buy).await {
                Err(Error::NotFound) => None,
                found => Some(found?),
            },
            None => None,
        };
        Ok(Self {
            operation,
            history,
            has_more_related: related.next_cursor.is_some(),
            related: related.items,
            buy,
        })
    }

    fn address(&self) -> String {
        operation_link(&self.operation.tenant, &self.operation.id)
    }

    /// How often to look again: soon while things are moving, and never while they wait for the reader.
    fn refresh(&self, visit: &Visit) -> Option<u64> {
        let operation = &self.operation;
        let is_ours_to_move = operation.is(State::NeedsReview)
            || operation.pause.as_ref().is_some_and(|pause| pause.resumable)
            || operation.reason_code == Some(Reason::Held)
            || Action::Approve.is_offered(visit, operation);
        let is_moving =
            self.history.last().is_some_and(|last| seconds_between(last.at, Timestamp::now()) < 30);
        (!operation.settled && !is_ours_to_move).then_some(if is_moving { 3 } else { 20 })
    }
}

pub(super) async fn page(
    visit: Visit,
    steps: Result<Steps<(String, String)>, crate::problem::Problem>,
) -> Page {
    let Steps((tenant, id)) = steps?;
    let story = Story::read(&visit, &visit.caller(&tenant)?, &id).await?;
    if let Some(name) = visit.param("show") {
        return whole_document(&story, &name).ok_or_else(Failure::no_such_page);
    }
    Ok(match visit.param("do").as_deref().and_then(Action::parse) {
        None => render(&visit, &story),
        Some(action) if action.is_offered(&visit, &story.operation) => {
            ask::page(&visit, &story, action, &Form::default())
        }
        Some(_) => {
            let notice = Notice::new("warn", "That cannot be done now. This is where it stands.");
            visit.redirect(&story.address(), &notice)
        }
    })
}

fn whole_document(Story { operation, history, .. }: &Story, name: &str) -> Option<Response> {
    Some(match name {
        "request" => json(StatusCode::OK, operation.request.as_ref()?),
        "history" => json(StatusCode::OK, history),
        "operation" => json(StatusCode::OK, operation),
        _ => return None,
    })
}

fn render(visit: &Visit, story: &Story) -> Response {
    let Story { operation, history, related, buy, .. } = story;
    let all_related =
        link(OPERATIONS, [("natural_key", &*operation.natural_key), ("tenant", &operation.tenant)]);
    let content = html! {
        (verdict(visit, story))
        .columns {
            .stack {
                (card("Timeline", html! { "Times in UTC" }, timeline::timeline(history)))
                @if !related.is_empty() {
                    @let more = html! { @if story.has_more_related { a href=(all_related) { "See all" } } };
                    (card("Others under the same order key", more, operations::short_table(related)))
                }
            }
            .stack {
                (card("Details", html! {}, details(operation)))
                @if let Some(buy) = buy { (media_buys::delivery_card(buy)) }
                @if !operation.refused_callbacks.is_empty() { (refusals(operation)) }
                (card("Documents", html! { "Without secrets" }, documents(operation)))
            }
        }
    };
    visit.live_page(&operation.natural_key, story.refresh(visit), content)
}

fn verdict(visit: &Visit, story: &Story) -> Markup {
    let (operation, answer) = (&story.operation, answer::answer(story));
    let others = &operation.other_media_buy_ids;
    let lead = operation.reason.as_deref().and_then(|reason| reason.split_once(" Lead: "));
    html! {
        section.verdict.(answer.tone) {
            .answer {
                p.about { strong.id { (operation.natural_key) } " " (standing(operation)) }
                h1 { (answer.headline) }
                p.lead { (answer.because) }
                @if let Some(other) = answer.see { p { (see(other)) } }
                @if let Some(reason) = operation.reason_code { p { (words::reason(reason).1) } }
                @if let Some(stop) = operation.pending_stop {
                    p { strong { "Its media buy will be " @if stop == Stop::Cancel { "canceled" } @else { "paused" } " as soon as it exists." } }
                }
                @if let Some((_, lead)) = lead { p { strong { "A lead: " } (lead) } }
                @if let Some(id) = &operation.waiting_for { p { "It waits for " a.id href=(operation_link(&operation.tenant, id)) { (id) } "." } }
                @if !others.is_empty() { p { "The seller has also named:" @for id in others { " " (buy_link(operation, id)) } } }
                @if let Some(error) = operation.error.as_ref().filter(|_| !operation.is(State::Completed)) {
                    blockquote { cite { @if operation.settled { "Why " } @else { "Last error " } code { (error.code()) } } (error.message()) }
                }
                (question(operation))
                (action::offers(visit, operation))
            }
            (order::summary(operation))
        }
    }
}

fn see(other: &OperationView) -> Markup {
    html! { "See " a.id href=(operation_link(&other.tenant, &other.id)) { (other.id) } " at " (other.seller) ": " (standing(other)) }
}

fn question(operation: &OperationView) -> Markup {
    html! {
        @if let Some(pause) = &operation.pause {
            blockquote {
                cite { "The seller's question " (pause.generation) }
                (pause.question.as_deref().unwrap_or("It did not put its question in words. See its prompt."))
            }
        }
    }
}

fn buy_link(operation: &OperationView, id: &str) -> Markup {
    html! { a.id href=(media_buy_link(&operation.tenant, &operation.seller, id)) { (id) } }
}

fn details(it: &OperationView) -> Markup {
    let text = |text: &String| html! { (text) };
    let id = |id: &String| html! { code { (id) } };
    let time = |time| html! { (utc(time)) };
    facts([
        ("Operation", Some(id(&it.id))),
        ("Tool", Some(id(&it.tool))),
        ("Tenant", Some(text(&it.tenant))),
        ("Media buy", it.media_buy_id.as_ref().map(|id| buy_link(it, id))),
        ("Seller's task", it.seller_task_id.as_ref().map(id)),
        ("Ordered by", Some(text(&it.principal))),
        ("Ordered", Some(time(it.created_at))),
        ("Settled", it.settled_at.map(time)),
        ("Attempts", Some(html! { (it.attempts) })),
        ("Next look", it.next_due_at.map(relative)),
        ("Not sent after", it.unsent.then(|| time(it.send_before))),
        ("Answer by", it.pause.as_ref().filter(|pause| pause.resumable).map(|pause| time(pause.expires_at))),
    ])
}

fn refusals(operation: &OperationView) -> Markup {
    let rows = operation.refused_callbacks.iter();
    let rows =
        rows.map(|it| [html! { code { (it.reason) } }, html! { (number(it.count)) }, relative(it.last_at)]);
    card("Refused callbacks", html! {}, table(["Reason", "#Count", "#Last"], rows))
}

fn documents(it: &OperationView) -> Markup {
    const WHOLE: &str = "?show=operation";
    let fingerprint = it.fingerprint.as_ref().map(|it| html! { "Fingerprint: " code { (it) } });
    let prompt = it.pause.as_ref().and_then(|pause| pause.details.as_ref());
    html! {
        .body {
            @match &it.request {
                Some(request) => (json_block("Request", request, "?show=request", None)),
                None => p.hint { "The request is no longer kept." },
            }
            @if let Some(prompt) = prompt { (json_block("The seller's prompt", prompt, WHOLE, None)) }
            @if let Some(result) = &it.result { (json_block("Result", result, WHOLE, fingerprint)) }
            @if let Some(latest) = &it.latest { (json_block("Latest content", latest, WHOLE, None)) }
            @if let Some(error) = &it.error { (json_block("Error", error, WHOLE, None)) }
        }
    }
}
