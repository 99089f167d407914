//! The first page: what needs a person now, and how everything else is going.

use std::{cmp::Reverse, collections::HashMap};

use adcp_ledger_core::{Filter, OperationView, Overview, Queue, SellerHealth, State, Tenants};
use maud::{Markup, html};

use super::{
    HOME, chart,
    layout::Page,
    parts::{
        self, banner, card, empty, link, number, operation_link, pill, relative, seconds_between, span,
        table, utc,
    },
    session::Visit,
};

const OPERATIONS: &str = "/console/operations";
const PAUSED: [State; 2] = [State::InputRequired, State::AuthRequired];
const NEED_A_PERSON: [State; 3] = [State::NeedsReview, State::InputRequired, State::AuthRequired];
const IN_DOUBT: [State; 2] = [State::DispatchUncertain, State::TerminalResultPending];

/// How many operations of each kind the page names. Its tiles lead to the rest.
const NAMED_PER_KIND: usize = 5;
const MAX_SELLERS: usize = 100;

/// Work or an event that has waited this many seconds is worth a warning.
const LATE: u64 = 60;
const STALE_EVENT: u64 = 600;

pub(super) async fn page(visit: Visit) -> Page {
    let (ledger, tenants) = (&visit.app.ledger, visit.auth.tenants()?);
    let overview = ledger.queries().overview(&tenants).await?;
    let queues: Vec<_> = overview.queues.iter().collect();
    let disputed = overview.sellers.iter().map(|it| it.disputed).sum();
    let mut waiting = Vec::new();
    let few = Filter { limit: Some(NAMED_PER_KIND), ..Filter::default() };
    if disputed > 0 {
        waiting =
            ledger.queries().list(&tenants, &Filter { disputed: Some(true), ..few.clone() }).await?.items;
    }
    for state in NEED_A_PERSON {
        let owners: Vec<_> =
            queues.iter().filter(|it| it.state == state.as_str()).map(|it| it.tenant.clone()).collect();
        if !owners.is_empty() {
            let filter = Filter { state: Some(state), ..few.clone() };
            waiting.extend(ledger.queries().list(&Tenants::Named(owners), &filter).await?.items);
        }
    }
    let total = disputed + count(&queues, &NEED_A_PERSON);
    let warnings = warnings(&visit, &overview);
    let content = html! {
        .heading {
            h1 {
                @match total {
                    0 if warnings.is_empty() => "Nothing needs a person",
                    0 => "Something needs a look",
                    1 => "1 operation needs a person",
                    _ => { (capped(total)) " operations need a person" }
                }
            }
            span.faint { "As of " (utc(overview.now)) }
        }
        @for warning in warnings { (warning) }
        (tiles(&visit, &overview, &queues, disputed))
        @if !waiting.is_empty() {
            @let shown = html! { @if total > waiting.len() as u64 { "The newest " (waiting.len()) " of " (capped(total)) } };
            (card("Needs a person now", shown, html! { ul.todo { @for it in &waiting { (todo(&visit, it)) } } }))
        }
        .columns {
            (card("Settlements", html! { "Last 24 hours" }, chart::settlements(&overview)))
            (card("Queues", html! {}, queue_table(&visit, &overview, &queues)))
        }
        (seller_card(&visit, &overview))
    };
    Ok(visit.page("Overview", content))
}

fn count(queues: &[&Queue], states: &[State]) -> u64 {
    queues.iter().filter(|it| states.iter().any(|state| it.state == state.as_str())).map(|it| it.count).sum()
}

/// A count that may have stopped at the cap.
fn capped(count: u64) -> String {
    number(count) + if count >= Overview::MAX_COUNT { "+" } else { "" }
}

fn lateness(overview: &Overview, seller: &SellerHealth) -> Option<u64> {
    seller.overdue_since.map(|since| seconds_between(since, overview.now)).filter(|late| *late >= LATE)
}

fn warnings(visit: &Visit, overview: &Overview) -> Vec<Markup> {
    let late = overview.sellers.iter().filter_map(|seller| lateness(overview, seller)).max();
    let late = late.map(|late| html! { strong { "Work is " (span(late)) " overdue. " } "Check that a worker is running and keeping up." });
    let dead = (overview.outbox.dead > 0).then(|| html! {
        strong { "Dead letters: " (capped(overview.outbox.dead)) ". " } "Your systems have not heard these outcomes. "
        a href=(visit.link("/console/events", &[("dead", "true")])) { "See why, and retry" }
    });
    let stale = overview
        .outbox
        .oldest
        .map(|oldest| seconds_between(oldest, overview.now))
        .filter(|age| *age >= STALE_EVENT);
    let stale = stale.map(|age| {
        html! {
            strong { "An event has waited " (span(age)) ". " } "Check the sink, or whatever claims events. "
            a href=(visit.link("/console/events", &[])) { "See the outbox" }
        }
    });
    let moves = overview.key_moves.iter().take(NAMED_PER_KIND).map(|it| {
        html! {
            strong { "The callback keys of " (it.seller) " moved " (relative(it.at)) ". " }
            "Confirm with the seller that " code { (it.to) } " replaces " code { (it.from) } "."
        }
    });
    let grave = late.into_iter().chain(dead).map(|text| banner("bad", text));
    grave.chain(stale.into_iter().chain(moves).map(|text| banner("warn", text))).collect()
}

fn tiles(visit: &Visit, overview: &Overview, queues: &[&Queue], disputed: u64) -> Markup {
    let in_state = |state: State| visit.link(OPERATIONS, &[("state", state.as_str())]);
    let pause = PAUSED.into_iter().find(|state| count(queues, &[*state]) > 0).unwrap_or(State::InputRequired);
    let completed = overview.hours.iter().map(|it| it.completed).sum();
    let tiles = [
        ("Disputed", capped(disputed), "bad", visit.link(OPERATIONS, &[("disputed", "true")])),
        ("In review", capped(count(queues, &[State::NeedsReview])), "warn", in_state(State::NeedsReview)),
        ("Paused", capped(count(queues, &PAUSED)), "ask", in_state(pause)),
        ("All open", capped(queues.iter().map(|it| it.count).sum()), "", "#queues".into()),
        ("Events waiting", capped(overview.outbox.waiting), "", visit.link("/console/events", &[])),
        ("Completed in 24 h", number(completed), "", in_state(State::Completed)),
    ];
    html! {
        .tiles {
            @for (name, value, tone, href) in tiles {
                a.tile.(if value == "0" { "" } else { tone }) href=(href) { span { (name) } strong { (value) } }
            }
        }
    }
}

fn todo(visit: &Visit, operation: &OperationView) -> Markup {
    let question = operation.pause.as_ref().and_then(|pause| pause.question.as_deref());
    html! {
        li {
            .state { @if operation.disputed { (pill("bad", "disputed")) } @else { (parts::state_pill(&operation.state)) } }
            .what {
                a.id href=(operation_link(&operation.tenant, &operation.id)) { (operation.id) }
                span.faint {
                    " " (operation.natural_key) " · " (operation.seller)
                    @if visit.has_several_tenants() { " · " (operation.tenant) }
                }
                p {
                    @match (&operation.reason, question) {
                        _ if operation.disputed => { "It is " (operation.state) ", but the seller has also said something else. Money may differ." }
                        (Some(reason), _) => (reason),
                        (None, Some(question)) => { "The seller asks: " q { (question) } }
                        (None, None) => "The seller is waiting for an answer.",
                    }
                }
            }
            span.faint { (relative(operation.created_at)) }
        }
    }
}

fn queue_table(visit: &Visit, overview: &Overview, queues: &[&Queue]) -> Markup {
    let mut states: Vec<_> = queues.iter().map(|it| it.state.as_str()).collect();
    states.sort_by_key(|name| (State::ALL.iter().position(|state| state.as_str() == *name), *name));
    states.dedup();
    let rows = html! {
        @for state in &states {
            @let members = || queues.iter().filter(|it| it.state == *state);
            @let oldest = members().map(|it| it.oldest).min().unwrap_or(overview.now);
            tr {
                td { a href=(visit.link(OPERATIONS, &[("state", state)])) { (parts::state_pill(state)) } }
                td.n { (capped(members().map(|it| it.count).sum())) }
                td.n { (span(seconds_between(oldest, overview.now))) }
            }
        }
    };
    html! { #queues { @if states.is_empty() { (empty("Every operation is settled.")) } @else { (table(&["State", "#Open", "#Oldest"], rows)) } } }
}

/// How worrying a seller is, with the tone and the words for that.
fn health(overview: &Overview, seller: &SellerHealth, queues: &[&Queue]) -> (u8, &'static str, &'static str) {
    let is_unsent = |it: &&Queue| {
        it.state == State::Staged.as_str() && seconds_between(it.oldest, overview.now) >= 5 * LATE
    };
    let findings = [
        (seller.disputed > 0, "bad", "disputes"),
        (lateness(overview, seller).is_some(), "bad", "work overdue"),
        (count(queues, &[State::NeedsReview]) > 0, "warn", "needs review"),
        (
            overview.key_moves.iter().any(|it| (&it.tenant, &it.seller) == (&seller.tenant, &seller.seller)),
            "warn",
            "keys moved",
        ),
        (count(queues, &IN_DOUBT) > 0, "warn", "in doubt"),
        (queues.iter().any(is_unsent), "warn", "writes unsent"),
        (seller.without_effect > seller.completed, "warn", "mostly failing"),
        (seller.completed == 0 && queues.is_empty(), "plain", "idle"),
    ];
    let found = (0..).zip(findings).find(|(_, (holds, ..))| *holds);
    found.map_or((u8::MAX, "good", "healthy"), |(rank, (_, tone, words))| (rank, tone, words))
}

fn seller_card(visit: &Visit, overview: &Overview) -> Markup {
    let mut queues = HashMap::<_, Vec<_>>::new();
    for queue in &overview.queues {
        queues.entry((&queue.tenant, &queue.seller)).or_default().push(queue);
    }
    let mut sellers: Vec<_> = overview
        .sellers
        .iter()
        .map(|seller| {
            let queues = queues.remove(&(&seller.tenant, &seller.seller)).unwrap_or_default();
            (health(overview, seller, &queues), seller, queues)
        })
        .collect();
    sellers.sort_by_key(|((rank, tone, _), seller, _)| (*tone == "plain", *rank, Reverse(seller.completed)));
    let figure = |n: u64| html! { td.n.faint[n == 0] { (number(n)) } };
    let rows = html! {
        @for ((_, tone, words), seller, queues) in sellers.iter().take(MAX_SELLERS) {
            @let tenant = visit.has_several_tenants().then_some(("tenant", seller.tenant.as_str()));
            tr {
                td { a.id href=(link(OPERATIONS, [("seller", seller.seller.as_str())].into_iter().chain(tenant))) { (seller.seller) } }
                @if tenant.is_some() { td { a href=(link(HOME, tenant)) { (seller.tenant) } } }
                td { (pill(tone, words)) }
                (figure(queues.iter().map(|it| it.count).sum()))
                (figure(count(queues, &IN_DOUBT)))
                (figure(count(queues, &[State::NeedsReview])))
                (figure(seller.disputed))
                (figure(seller.completed))
                (figure(seller.without_effect))
            }
        }
    };
    let headings = [
        "Seller",
        visit.tenant_heading(),
        "Health",
        "#Open",
        "#In doubt",
        "#In review",
        "#Disputed",
        "#Completed, 24 h",
        "#No effect, 24 h",
    ];
    let aside = html! { @if sellers.len() > MAX_SELLERS { "The " (MAX_SELLERS) " most worrying of " (number(sellers.len() as u64)) } };
    card(
        "Sellers",
        aside,
        if sellers.is_empty() { empty("Nothing has been staged yet.") } else { table(&headings, rows) },
    )
}
