//! The first page: what needs a person now, and how everything else is going. Each count opens a list of just that many.

use adcp_ledger_core::{Error, Filter, OperationView, Overview, Reason, Role, State, Tenants, Wait};
use jiff::Timestamp;
use maud::{Markup, html};

use super::{
    chart,
    layout::Page,
    operations::{commitment, name},
    parts::{
        APPROVALS, EVENTS, FREEZE, OPERATIONS, banner, card, empty, number, or_dash, relative,
        seconds_between, span, table, utc,
    },
    sellers::{Seller, seller_card, sellers},
    session::Visit,
    words::{self, standing, state_pill},
};

const NEED_A_PERSON: [State; 3] = [State::NeedsReview, State::InputRequired, State::AuthRequired];

/// How many of each kind the page names. Its tiles lead to the rest.
const NAMED_PER_KIND: usize = 5;
/// An event that has waited this many seconds is worth a warning.
const STALE_EVENT: u64 = 600;

/// What the page counts.
struct Counts<'a> {
    overview: &'a Overview,
    disputed: u64,
    approvals: u64,
}

impl Counts<'_> {
    fn of(&self, state: State) -> u64 {
        self.overview.queues.iter().filter(|it| it.state == state.as_str()).map(|it| it.count).sum()
    }

    fn needing_a_person(&self) -> u64 {
        self.disputed + self.approvals + NEED_A_PERSON.map(|state| self.of(state)).iter().sum::<u64>()
    }

    /// Settlements are counted by the hour, so from the start of the earliest whole one in the last day.
    fn settled_since(&self) -> Timestamp {
        Timestamp::from_second((self.overview.now.as_second() / 3600 - 23) * 3600).unwrap_or_default()
    }

    fn since(&self) -> String {
        let hour = self.settled_since().strftime("%H:%M").to_string();
        if hour == "00:00" { "today".into() } else { format!("since {hour} yesterday") }
    }
}

pub(super) async fn page(visit: Visit) -> Page {
    let (queries, tenants) = (visit.app.ledger.queries(), visit.auth.tenants()?);
    let (overview, waits) = tokio::try_join!(queries.overview(&tenants), queries.waits(&tenants))?;
    let is_approval = |wait: &&Wait| wait.reason == Reason::AwaitingApproval;
    let counts = Counts {
        overview: &overview,
        disputed: overview.sellers.iter().map(|it| it.disputed).sum(),
        approvals: waits.iter().filter(is_approval).map(|it| it.count).sum(),
    };
    let (named, total) = (some_needing_a_person(&visit, &tenants, &counts).await?, counts.needing_a_person());
    let sellers = sellers(&overview, &waits);
    let warnings = warnings(&visit, &overview, &sellers);
    let content = html! {
        .heading {
            h1 {
                @match total {
                    0 if warnings.is_empty() && visit.freezes.is_empty() => "Nothing needs a person",
                    0 => "Something needs a look",
                    1 => "1 order needs a person",
                    _ => { (capped(total)) " orders need a person" }
                }
            }
            .buttons {
                span.faint { "As of " (utc(overview.now)) }
                @if visit.is(Role::Operator) { a.button href=(visit.link(FREEZE, &[])) { "Freeze sending…" } }
            }
        }
        @for warning in warnings { (warning) }
        (tiles(&visit, &counts))
        @if !named.is_empty() {
            @let shown = html! { @if total > named.len() as u64 { (named.len()) " of " (capped(total)) } };
            @let headings = ["Order", "State", "What to do", "#Amount", visit.tenant_heading(), "Seller"];
            (card("Needs a person now", shown, table(headings, named.iter().map(todo))))
        }
        .columns {
            (card("Settlements", html! { "By the hour, " (counts.since()) }, chart::settlements(&overview)))
            (card("Open orders", html! {}, queue_table(&visit, &counts)))
        }
        (seller_card(&visit, &sellers, &counts.since()))
    };
    Ok(visit.live_page("Overview", Some(30), content))
}

async fn some_needing_a_person(
    visit: &Visit,
    tenants: &Tenants,
    counts: &Counts<'_>,
) -> Result<Vec<OperationView>, Error> {
    let (queries, mut named) = (visit.app.ledger.queries(), Vec::new());
    let few = Filter { limit: Some(NAMED_PER_KIND), ..Filter::default() };
    if counts.disputed > 0 {
        named = queries.list(tenants, &Filter { disputed: Some(true), ..few.clone() }).await?.items;
    }
    if counts.approvals > 0 {
        named.extend(queries.waiting(tenants, Reason::AwaitingApproval, NAMED_PER_KIND).await?);
    }
    for state in NEED_A_PERSON {
        let queues = counts.overview.queues.iter().filter(|it| it.state == state.as_str());
        let owners: Vec<_> = queues.map(|it| it.tenant.clone()).collect();
        if !owners.is_empty() {
            let filter = Filter { state: Some(state), ..few.clone() };
            named.extend(queries.list(&Tenants::Named(owners), &filter).await?.items);
        }
    }
    Ok(named)
}

/// A count that may have stopped at the cap.
fn capped(count: u64) -> String {
    number(count) + if count >= Overview::MAX_COUNT { "+" } else { "" }
}

fn warnings(visit: &Visit, overview: &Overview, sellers: &[Seller<'_>]) -> Vec<Markup> {
    let faults = sellers.iter().filter_map(|seller| Some((seller, seller.fault()?))).take(NAMED_PER_KIND);
    let faults = faults.map(|(seller, fault)| {
        let (short, long) = words::reason(fault.reason);
        html! {
            strong { (fault.seller) @if visit.has_several_tenants() { " for " (fault.tenant) } ": " (short) ". " } (long) " "
            "Orders affected: " (capped(fault.count)) ". " a href=(seller.link(visit)) { "See the seller's orders" }
        }
    });
    let late = sellers.iter().filter_map(|seller| seller.lateness).max();
    let late = late.map(|late| html! { strong { "Work is " (span(late)) " overdue. " } "Check that a worker is running and keeping up." });
    let dead = (overview.outbox.dead > 0).then(|| html! {
        strong { "Dead letters: " (capped(overview.outbox.dead)) ". " } "Your systems have not heard these events, and they are no longer tried. "
        a href=(visit.link(EVENTS, &[("dead", "true")])) { "See why, and retry" }
    });
    let stale = overview
        .outbox
        .oldest
        .map(|oldest| seconds_between(oldest, overview.now))
        .filter(|age| *age >= STALE_EVENT);
    let stale = stale.map(|age| {
        html! {
            strong { "An event has waited " (span(age)) ". " } "Check the system that should take it. "
            a href=(visit.link(EVENTS, &[("dead", "false")])) { "See what waits" }
        }
    });
    let moves = overview.key_moves.iter().take(NAMED_PER_KIND).map(|it| {
        html! {
            strong { "The callback keys of " (it.seller) " moved " (relative(it.at)) ". " }
            "Confirm with the seller that " code { (it.to) } " replaces " code { (it.from) } "."
        }
    });
    let outages = overview.outages.iter().take(NAMED_PER_KIND).map(|it| {
        html! {
            @if let Some(error) = &it.last_error {
                strong { (it.seller) " went down " (relative(it.since)) ". " }
                "Orders wait, and go out by themselves once it answers. " code { (error) }
            } @else {
                strong { (it.seller) " is refusing or failing calls. " } "Orders go out more slowly for now."
            }
        }
    });
    let grave = faults.chain(late).chain(dead).map(|text| banner("bad", text));
    grave.chain(stale.into_iter().chain(outages).chain(moves).map(|text| banner("warn", text))).collect()
}

fn tiles(visit: &Visit, counts: &Counts<'_>) -> Markup {
    let in_state = |name: &str, state: State, tone| {
        (
            name.to_owned(),
            capped(counts.of(state)),
            tone,
            visit.link(OPERATIONS, &[("state", state.as_str())]),
        )
    };
    let (overview, since) = (counts.overview, counts.settled_since().to_string());
    let completed = visit.link(OPERATIONS, &[("state", State::Completed.as_str()), ("settled_from", &since)]);
    let tiles = [
        Some((
            "Disputed".into(),
            capped(counts.disputed),
            "bad",
            visit.link(OPERATIONS, &[("disputed", "true")]),
        )),
        Some(in_state("In review", State::NeedsReview, "warn")),
        Some(("To approve".into(), capped(counts.approvals), "ask", visit.link(APPROVALS, &[]))),
        Some(in_state("Seller has a question", State::InputRequired, "ask")),
        (counts.of(State::AuthRequired) > 0)
            .then(|| in_state("Seller wants a login", State::AuthRequired, "ask")),
        Some((
            "Events waiting".into(),
            capped(overview.outbox.waiting),
            "",
            visit.link(EVENTS, &[("dead", "false")]),
        )),
        Some((
            format!("Completed {}", counts.since()),
            number(overview.hours.iter().map(|it| it.completed).sum()),
            "",
            completed,
        )),
    ];
    html! {
        .tiles {
            @for (name, value, tone, href) in tiles.into_iter().flatten() {
                a.tile.(if value == "0" { "" } else { tone }) href=(href) { span { (name) } strong { (value) } }
            }
        }
    }
}

fn todo(operation: &OperationView) -> [Markup; 6] {
    let what = html! {
        p.clamp {
            @match (operation.reason_code, operation.pause.as_ref().and_then(|pause| pause.question.as_deref())) {
                _ if operation.disputed => "The seller has also said something else, so money may differ. Check with the seller.",
                (Some(reason), _) => (words::reason(reason).1),
                (None, Some(question)) => { "The seller asks: " q { (question) } }
                (None, None) => "The seller is waiting for an answer.",
            }
        }
    };
    let amount = or_dash(commitment(operation).map(|money| money.to_string()));
    [
        name(operation),
        standing(operation),
        what,
        amount,
        html! { (operation.tenant) },
        html! { (operation.seller) },
    ]
}

fn queue_table(visit: &Visit, counts: &Counts<'_>) -> Markup {
    let overview = counts.overview;
    let row = |state: State| {
        let oldest =
            overview.queues.iter().filter(|it| it.state == state.as_str()).map(|it| it.oldest).min()?;
        Some([
            html! { a href=(visit.link(OPERATIONS, &[("state", state.as_str())])) { (state_pill(state.as_str())) } },
            html! { (capped(counts.of(state))) },
            html! { (span(seconds_between(oldest, overview.now))) },
        ])
    };
    match overview.queues.is_empty() {
        true => empty("Every order is settled."),
        false => table(["State", "#Open", "#Oldest"], State::ALL.into_iter().filter_map(row)),
    }
}
