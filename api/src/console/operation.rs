//! One operation: the answer first, then the timeline with its evidence, what can be done, and the details.

use adcp_ledger_core::{Caller, Error, Filter, HistoryItem, MediaBuy, OperationView, State, Tenants};
use maud::{Markup, html};

use super::{
    actions::{self, Draft},
    answer::{answer, is_purchase},
    layout::Page,
    lists,
    parts::{
        banner, card, json_block, link, number, operation_link, or_dash, relative, standing, state_pill,
        table, tone, utc,
    },
    session::Visit,
};
use crate::query::Steps;

const MAX_RELATED: usize = 10;

pub(super) async fn page(visit: Visit, Steps((tenant, id)): Steps<(String, String)>) -> Page {
    let done = visit.params().text("done").and_then(|action| actions::confirmation(&action));
    let notice = html! { @if let Some(done) = done { (banner("good", html! { (done) })) } };
    render(&visit, &caller(&visit, &tenant)?, &id, notice, &Draft::default()).await
}

/// Another tenant's page is not found, as in the API.
pub(super) fn caller(visit: &Visit, tenant: &str) -> Result<Caller, Error> {
    visit.auth.principal.caller(Some(tenant)).map_err(|_| Error::NotFound)
}

pub(super) async fn render(visit: &Visit, caller: &Caller, id: &str, notice: Markup, draft: &Draft) -> Page {
    let ledger = &visit.app.ledger;
    let operation = ledger.get(caller, id).await?;
    let history = ledger.queries().history(caller, id).await?;
    let same_key = Filter {
        natural_key: Some(operation.natural_key.clone()),
        limit: Some(MAX_RELATED),
        ..Filter::default()
    };
    let mut related = ledger.queries().list(&Tenants::one(&caller.tenant), &same_key).await?;
    related.items.retain(|it| it.id != id);
    let delivery = match &operation.media_buy_id {
        Some(buy) => ledger.media_buy(caller, &operation.seller, buy).await.ok(),
        None => None,
    };
    let all_related =
        link("/console/operations", [("natural_key", &*operation.natural_key), ("tenant", &caller.tenant)]);
    let content = html! {
        (notice)
        (verdict(visit, &operation, &related.items))
        .columns {
            .stack {
                (card("Timeline", html! { "Times in UTC" }, timeline(&history)))
                (actions::forms(visit, &operation, draft))
                @if let Some(table) = related_table(&related.items) {
                    @let more = html! { @if related.next_cursor.is_some() { a href=(all_related) { "See all" } } };
                    (card("Under the same natural key", more, table))
                }
            }
            .stack {
                (card("Details", html! {}, details(&operation)))
                @if let Some(buy) = &delivery { (delivery_card(buy)) }
                @if !operation.refused_callbacks.is_empty() { (refusals(&operation)) }
                (card("Payloads", html! { "Without secrets" }, payloads(&operation)))
            }
        }
    };
    Ok(visit.page(id, content))
}

fn verdict(visit: &Visit, operation: &OperationView, related: &[OperationView]) -> Markup {
    let answer = answer(operation);
    let is_bought = |it: &OperationView| it.is(State::Completed) && is_purchase(it);
    let bought_elsewhere =
        related.iter().find(|it| is_purchase(operation) && !is_bought(operation) && is_bought(it));
    html! {
        section.verdict.(answer.tone) {
            .about {
                p { code.id { (operation.id) } " " (standing(operation)) }
                p.faint { (operation.tool) " at " (operation.seller) " for " (operation.natural_key) }
            }
            h1 { (answer.headline) }
            p.lead {
                (answer.because)
                @if let Some(buy) = operation.media_buy_id.as_ref().filter(|_| is_bought(operation)) {
                    " The media buy is " code { (buy) } "."
                }
            }
            @if let Some(reason) = &operation.reason { p { (reason) } }
            @let others: Vec<_> = operation.other_media_buy_ids.iter().filter(|id| Some(*id) != operation.media_buy_id.as_ref()).collect();
            @if !others.is_empty() { p { "The seller has also named:" @for id in others { " " code { (id) } } } }
            @if let Some(other) = bought_elsewhere {
                p { strong { "Another operation did buy under this natural key: " } a.id href=(operation_link(&other.tenant, &other.id)) { (other.id) } " at " (other.seller) "." }
            }
            @if let Some(error) = operation.error.as_ref().filter(|_| !operation.is(State::Completed)) {
                blockquote { cite { @if operation.settled { "Error " } @else { "Last error " } code { (error.code()) } } (error.message()) }
            }
            @if let Some(question) = operation.pause.as_ref().and_then(|pause| pause.question.as_ref()) {
                blockquote { cite { "The seller asks" } (question) }
            }
            (actions::buttons(visit, operation))
        }
    }
}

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

fn timeline(history: &[HistoryItem]) -> Markup {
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
                            (json_block("Evidence", evidence, digest))
                        }
                    }
                }
            }
        }
    }
}

fn related_table(related: &[OperationView]) -> Option<Markup> {
    let rows = html! {
        @for it in related {
            tr {
                td { a.id href=(operation_link(&it.tenant, &it.id)) { (it.id) } }
                td.tight { (standing(it)) }
                td { (it.seller) }
                td.faint { (it.tool) }
                td.n.faint { (relative(it.created_at)) }
            }
        }
    };
    (!related.is_empty()).then(|| table(&["Operation", "State", "Seller", "Tool", "#Staged"], rows))
}

fn facts<const N: usize>(facts: [(&str, Option<Markup>); N]) -> Markup {
    html! { dl { @for (name, value) in facts { @if let Some(value) = value { dt { (name) } dd { (value) } } } } }
}

fn details(it: &OperationView) -> Markup {
    let text = |text: &String| html! { (text) };
    let id = |id: &String| html! { code { (id) } };
    let time = |time| html! { (utc(time)) };
    let account = it
        .account
        .as_ref()
        .map(|account| account["account_id"].as_str().map_or_else(|| account.to_string(), Into::into));
    facts([
        ("Tenant", Some(text(&it.tenant))),
        ("Seller", Some(text(&it.seller))),
        ("Account", account.as_ref().map(id)),
        ("Natural key", Some(id(&it.natural_key))),
        ("Purchase order", it.purchase_order_ref.as_ref().map(id)),
        ("Media buy", it.media_buy_id.as_ref().map(id)),
        ("Seller's task", it.seller_task_id.as_ref().map(id)),
        ("Staged by", Some(text(&it.principal))),
        ("Staged", Some(time(it.created_at))),
        ("Settled", it.settled_at.map(time)),
        ("Attempts", Some(html! { (it.attempts) })),
        ("Next look", it.next_due_at.map(relative)),
        ("Send before", (!it.settled).then(|| time(it.send_before))),
        ("Pause expires", it.pause.as_ref().map(|pause| time(pause.expires_at))),
    ])
}

fn delivery_card(buy: &MediaBuy) -> Markup {
    let facts = facts([
        ("Status", Some(lists::status(buy))),
        ("Spend", Some(or_dash(lists::spend(buy)))),
        ("Impressions", Some(or_dash(buy.impressions.map(number)))),
        ("Last error", buy.last_error.as_ref().map(|error| html! { (error) })),
    ]);
    card(
        "Delivery",
        html! { @match buy.checked_at { Some(at) => { "Checked " (relative(at)) } None => "Not checked yet" } },
        facts,
    )
}

fn refusals(operation: &OperationView) -> Markup {
    let rows = html! {
        @for it in &operation.refused_callbacks {
            tr { td { code { (it.reason) } } td.n { (number(it.count)) } td.n.faint { (relative(it.last_at)) } }
        }
    };
    card("Refused callbacks", html! {}, table(&["Reason", "#Count", "#Last"], rows))
}

fn payloads(it: &OperationView) -> Markup {
    let fingerprint = it.fingerprint.as_ref().map(|it| html! { "Fingerprint: " code { (it) } });
    html! {
        .body {
            @match &it.request {
                Some(request) => (json_block("Request", request, None)),
                None => p.hint { "The request has been pruned." },
            }
            @if let Some(details) = it.pause.as_ref().and_then(|pause| pause.details.as_ref()) { (json_block("The seller's prompt", details, None)) }
            @if let Some(result) = &it.result { (json_block("Result", result, fingerprint)) }
            @if let Some(latest) = &it.latest { (json_block("Latest content", latest, None)) }
            @if let Some(error) = &it.error { (json_block("Error", error, None)) }
        }
    }
}
