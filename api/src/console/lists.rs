//! Search, and the lists of operations, media buys and events.

use adcp_ledger_core::{Filter, MediaBuy, OperationView, OutboxItem, Role, State};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};

use super::{
    answer::answer,
    layout::Page,
    parts::{banner, empty, link, number, operation_link, or_dash, pill, relative, standing, table},
    session::Visit,
};

impl Visit {
    /// The heading of a table's tenant column, which is left out for a principal with one tenant.
    pub(super) fn tenant_heading(&self) -> &'static str {
        if self.has_several_tenants() { "Tenant" } else { "" }
    }

    fn tenant_cell(&self, tenant: &str) -> Markup {
        html! { @if self.has_several_tenants() { td { (tenant) } } }
    }

    /// A list's page: its controls, its table, and the way to its next page.
    fn list_page(
        &self,
        title: &str,
        controls: Markup,
        table: Option<Markup>,
        next_cursor: Option<&str>,
    ) -> Page {
        let given: Vec<_> =
            url::form_urlencoded::parse(self.uri.query().unwrap_or_default().as_bytes()).collect();
        let kept = || {
            given
                .iter()
                .map(|(name, value)| (&**name, &**value))
                .filter(|(name, _)| !["cursor", "retried"].contains(name))
        };
        let is_first = self.params().cursor().is_none();
        let content = html! {
            .heading { h1 { (title) } }
            (controls)
            section.card { (table.unwrap_or_else(|| empty("Nothing matches."))) }
            nav.pages aria-label="Pages" {
                @if !is_first { a.button href=(link(self.uri.path(), kept())) { "First page" } }
                @if let Some(cursor) = next_cursor {
                    a.button rel="next" href=(link(self.uri.path(), kept().chain([("cursor", cursor)]))) { "Next page" }
                }
            }
        };
        Ok(self.page(title, content))
    }

    fn filters(&self, fields: Markup) -> Markup {
        html! {
            form.filters {
                @if self.has_several_tenants() { label { "Tenant" input name="tenant" value=[&self.auth.tenant] placeholder="All"; } }
                (fields)
                button { "Filter" }
            }
        }
    }

    fn filter_field(&self, label: &str, name: &'static str, kind: &str) -> Markup {
        let value = self.params().text(name);
        // A date field would drop a time that came in a link.
        let kind =
            if kind == "date" && value.as_ref().is_some_and(|it| it.len() > 10) { "text" } else { kind };
        html! { label { (label) input type=(kind) name=(name) value=[value] placeholder="Any"; } }
    }

    fn filter_choice(&self, label: &str, name: &'static str, choices: &[&str]) -> Markup {
        let chosen = self.params().text(name);
        html! {
            label { (label) select name=(name) {
                option value="" { "Any" }
                @for choice in choices { option selected[chosen.as_deref() == Some(choice)] { (choice) } }
            } }
        }
    }
}

pub(super) fn operation_table(visit: &Visit, operations: &[OperationView]) -> Option<Markup> {
    let rows = html! {
        @for it in operations {
            tr {
                td { a.id href=(operation_link(&it.tenant, &it.id)) { (it.id) } }
                td.tight title=(answer(it).headline) { (standing(it)) }
                td { (it.natural_key) }
                (visit.tenant_cell(&it.tenant))
                td { (it.seller) }
                td.faint { (it.tool) }
                td { (or_dash(it.media_buy_id.as_ref().map(|id| html! { code { (id) } }))) }
                td.n.faint { (relative(it.created_at)) }
            }
        }
    };
    let headings = [
        "Operation",
        "State",
        "Natural key",
        visit.tenant_heading(),
        "Seller",
        "Tool",
        "Media buy",
        "#Staged",
    ];
    (!operations.is_empty()).then(|| table(&headings, rows))
}

pub(super) async fn operations(visit: Visit) -> Page {
    let mut params = visit.params();
    let filter = params.filter()?;
    params.finish()?;
    let page = visit.app.ledger.queries().list(&visit.auth.tenants()?, &filter).await?;
    let exact = [
        ("Natural key", "natural_key", &filter.natural_key),
        ("Purchase order", "purchase_order_ref", &filter.purchase_order_ref),
        ("Media buy", "media_buy_id", &filter.media_buy_id),
    ];
    let controls = visit.filters(html! {
        (visit.filter_choice("State", "state", &State::ALL.map(State::as_str)))
        (visit.filter_field("Seller", "seller", "text"))
        (visit.filter_field("Tool", "tool", "text"))
        @for (label, name, value) in exact { @if value.is_some() { (visit.filter_field(label, name, "text")) } }
        (visit.filter_choice("Disputed", "disputed", &["true", "false"]))
        (visit.filter_field("Settled from", "settled_from", "date"))
        (visit.filter_field("Settled before", "settled_to", "date"))
    });
    visit.list_page("Operations", controls, operation_table(&visit, &page.items), page.next_cursor.as_deref())
}

/// It looks in all of the principal's tenants, since a miss may be taken for "we did not buy it".
pub(super) async fn search(visit: Visit) -> Page {
    let text = visit.params().text("q").unwrap_or_default();
    let text = text.trim();
    let found = visit.app.ledger.queries().search(&visit.auth.principal.tenants, text).await?;
    if let [only] = &found[..] {
        return Ok(Redirect::to(&operation_link(&only.tenant, &only.id)).into_response());
    }
    let all = |name, words| html! { a href=(link("/console/operations", [(name, text)])) { (words) } };
    let content = html! {
        .heading { h1 { "Results for " q { (text) } } }
        @if found.len() >= Filter::DEFAULT_LIMIT {
            p.scope {
                "These are the newest. List all by " (all("natural_key", "natural key")) ", "
                (all("purchase_order_ref", "purchase order")) " or " (all("media_buy_id", "media buy")) "."
            }
        }
        section.card {
            (operation_table(&visit, &found).unwrap_or_else(|| empty(
                "No operation of yours has exactly this id, natural key, purchase order or media buy id. Case matters."
            )))
        }
    };
    Ok(visit.page("Search", content))
}

pub(super) fn spend(buy: &MediaBuy) -> Option<String> {
    let cents = (buy.spend?.abs() * 100.0).round() as u64;
    let (sign, currency) =
        (if buy.spend? < 0.0 { "-" } else { "" }, buy.currency.as_deref().unwrap_or_default());
    Some(format!("{sign}{}.{:02} {currency}", number(cents / 100), cents % 100))
}

pub(super) fn status(buy: &MediaBuy) -> Markup {
    let tone = |status: &str| {
        if buy.ended {
            "plain"
        } else if status == "active" {
            "good"
        } else {
            "busy"
        }
    };
    or_dash(buy.status.as_ref().map(|status| pill(tone(status), status)))
}

pub(super) async fn media_buys(visit: Visit) -> Page {
    let page = visit.app.media_buy_page(&visit.auth, visit.params()).await?;
    let rows = html! {
        @for it in &page.items {
            tr {
                td { code { (it.media_buy_id) } }
                td { (status(it)) }
                (visit.tenant_cell(&it.tenant))
                td { (it.seller) }
                td { a.id href=(operation_link(&it.tenant, &it.operation_id)) { (it.operation_id) } }
                td.n { (or_dash(spend(it))) }
                td.n { (or_dash(it.impressions.map(number))) }
                td.n.faint title=[&it.last_error] { (or_dash(it.checked_at.map(relative))) }
            }
        }
    };
    let headings = [
        "Media buy",
        "Status",
        visit.tenant_heading(),
        "Seller",
        "Bought by",
        "#Spend",
        "#Impressions",
        "#Checked",
    ];
    let controls = visit.filters(html! { (visit.filter_field("Seller", "seller", "text")) (visit.filter_field("Status", "status", "text")) });
    let table = (!page.items.is_empty()).then(|| table(&headings, rows));
    visit.list_page("Media buys", controls, table, page.next_cursor.as_deref())
}

pub(super) async fn events(visit: Visit) -> Page {
    let mut params = visit.params();
    let retried: Option<u64> = params.parsed("retried", "a count")?;
    let page = visit.app.event_page(&visit.auth, params).await?;
    let dead_only = visit.params().flag("dead")? == Some(true);
    let mut with_dead: Vec<_> = page.items.iter().filter(|it| it.dead).map(|it| it.tenant.as_str()).collect();
    with_dead.sort_unstable();
    with_dead.dedup();
    let controls = html! {
        @if let Some(retried) = retried { (banner("good", html! { "Events that are due again: " (number(retried)) "." })) }
        .filters {
            nav.tabs aria-label="Which events" {
                a href=(visit.link("/console/events", &[])) aria-current=[(!dead_only).then_some("page")] { "All unacknowledged" }
                a href=(visit.link("/console/events", &[("dead", "true")])) aria-current=[dead_only.then_some("page")] { "Dead letters" }
            }
            @for tenant in with_dead {
                (retry_form(&visit, tenant, None, html! { "Retry all dead letters" @if visit.has_several_tenants() { " of " (tenant) } }))
            }
        }
    };
    let headings = [
        "Subject",
        "Type",
        visit.tenant_heading(),
        "Status",
        "Last error",
        "#Attempts",
        "#Created",
        "#Next try",
    ];
    let rows = html! { @for it in &page.items { (event_row(&visit, it)) } };
    let table = (!page.items.is_empty()).then(|| table(&headings, rows));
    visit.list_page("Events", controls, table, page.next_cursor.as_deref())
}

fn event_row(visit: &Visit, event: &OutboxItem) -> Markup {
    let href = match event.kind.starts_with("adcp.operation.") {
        true => operation_link(&event.tenant, &event.subject),
        false => link("/console/search", [("q", event.subject.as_str())]),
    };
    html! {
        tr {
            td { a.id href=(href) { (event.subject) } }
            td.faint { (event.kind) }
            (visit.tenant_cell(&event.tenant))
            td { @if event.dead { (pill("bad", "dead")) } @else { (pill("busy", "waiting")) } }
            td { (or_dash(event.last_error.as_ref())) }
            td.n { (event.attempts) }
            td.n.faint { (relative(event.created_at)) }
            td.n.faint {
                @match event.due_at {
                    Some(due) if due <= jiff::Timestamp::now() => "due",
                    Some(due) => (relative(due)),
                    None => (retry_form(visit, &event.tenant, Some(&event.id), html! { "Retry" })),
                }
            }
        }
    }
}

fn retry_form(visit: &Visit, tenant: &str, id: Option<&str>, label: Markup) -> Markup {
    html! {
        @if visit.is(Role::Operator) {
            form method="post" action=(visit.link("/console/events", &[])) {
                (visit.csrf_field())
                input type="hidden" name="tenant" value=(tenant);
                input type="hidden" name="id" value=[id];
                button.small[id.is_some()] { (label) }
            }
        }
    }
}
