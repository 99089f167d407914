//! The events that the tenant's systems have not acknowledged, and trying dead ones again.

use std::collections::BTreeSet;

use adcp_ledger_core::{OutboxFilter, OutboxItem, Role};
use axum::body::Body;
use jiff::Timestamp;
use maud::{Markup, html};

use super::{
    layout::Page,
    parts::{EVENTS, MONEY, Notice, empty, link, number, operation_link, or_dash, pill, relative, table},
    session::Visit,
};

const PAGE: usize = 50;
const TABS: [(&str, Option<&str>); 3] =
    [("All", None), ("Waiting", Some("false")), ("Dead letters", Some("true"))];

pub(super) async fn page(visit: Visit) -> Page {
    let (mut params, tab) = (visit.params(), visit.param("dead"));
    let (dead, stream, after_seq) =
        (params.flag("dead")?, params.text("stream"), params.parsed("cursor", "a number")?);
    let filter = OutboxFilter { dead, stream, after_seq };
    let mut items = visit.app.ledger.events().list(&visit.auth.tenants()?, &filter, PAGE + 1).await?;
    let next_cursor = (items.len() > PAGE).then(|| items[PAGE - 1].seq.to_string());
    items.truncate(PAGE);
    let with_dead: BTreeSet<_> = items.iter().filter(|it| it.dead).map(|it| it.tenant.as_str()).collect();
    let headings = [
        "About",
        "Status",
        "Stream",
        visit.tenant_heading(),
        "Last error",
        "#Attempts",
        "#Created",
        "#Next try",
    ];
    let content = html! {
        .heading { h1 { "Events" } span.faint { "What your systems have not heard yet. A dead letter is no longer tried." } }
        .filters {
            nav.tabs aria-label="Which events" {
                @for (name, dead) in TABS {
                    a href=(visit.relink(EVENTS, &[("dead", dead), ("cursor", None)])) aria-current=[(tab.as_deref() == dead).then_some("page")] { (name) }
                }
            }
            @for tenant in with_dead {
                (retry_form(&visit, tenant, None, html! { "Retry all dead letters" @if visit.has_several_tenants() { " of " (tenant) } }))
            }
        }
        section.card { @if items.is_empty() { (empty("There are none.")) } @else { (table(headings, items.iter().map(|it| row(&visit, it)))) } }
        (visit.pages(next_cursor.as_deref()))
    };
    Ok(visit.live_page("Events", items.iter().any(|it| !it.dead).then_some(5), content))
}

fn row(visit: &Visit, event: &OutboxItem) -> [Markup; 8] {
    let about = match event.kind.split('.').nth(1) {
        Some("media_buy") => link("/console/search", [("q", event.subject.as_str())]),
        Some("limit") => MONEY.into(),
        _ => operation_link(&event.tenant, &event.subject),
    };
    [
        html! { a.id href=(about) { (event.subject) } small { (event.kind) } },
        match (event.dead, &event.last_error) {
            (true, _) => pill("bad", "dead"),
            (false, Some(_)) => pill("warn", "retrying"),
            (false, None) => pill("busy", "waiting"),
        },
        html! { (event.stream) },
        html! { (event.tenant) },
        or_dash(event.last_error.as_ref()),
        html! { (event.attempts) },
        relative(event.created_at),
        match event.due_at {
            Some(due) if due <= Timestamp::now() => html! { "Now" },
            Some(due) => relative(due),
            None => retry_form(visit, &event.tenant, Some(event), html! { "Retry" }),
        },
    ]
}

fn retry_form(visit: &Visit, tenant: &str, event: Option<&OutboxItem>, label: Markup) -> Markup {
    html! {
        @if visit.is(Role::Operator) {
            form.small[event.is_some()] method="post" action=(visit.link(EVENTS, &[])) {
                (visit.csrf_field())
                input type="hidden" name="tenant" value=(tenant);
                input type="hidden" name="id" value=[event.map(|it| &it.id)];
                input type="hidden" name="stream" value=[event.map(|it| &it.stream)];
                button { (label) }
            }
        }
    }
}

pub(super) async fn retry(visit: Visit, body: Body) -> Page {
    let form = visit.form(body).await?;
    let caller = visit.auth.principal.caller(form.get("tenant"))?;
    let notice = match visit.app.ledger.events().retry(&caller, form.get("stream"), form.get("id")).await? {
        0 => Notice::new("plain", "Nothing was left to retry."),
        count => {
            let words = "That is not yet delivery: whatever is still listed here has not been accepted.";
            Notice::new("busy", format!("Queued again: {}. {words}", number(count)))
        }
    };
    Ok(visit.redirect(&visit.link(EVENTS, &[]), &notice))
}
