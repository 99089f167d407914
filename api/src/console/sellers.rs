//! How each seller is doing, judged by what its open operations are waiting for.

use std::{cmp::Reverse, collections::HashMap};

use adcp_ledger_core::{Overview, Reason, SellerHealth, State, Wait};
use maud::{Markup, html};

use super::{
    parts::{HOME, OPERATIONS, card, empty, link, number, pill, seconds_between, table},
    session::Visit,
    words,
};

const MAX_SELLERS: usize = 100;
/// Work that has waited this many seconds for a worker is worth a warning.
const LATE: u64 = 60;

/// The reasons that say something is wrong between us and the seller, the gravest first.
const FAULTS: [Reason; 6] = [
    Reason::CredentialRefused,
    Reason::SellerUnreachable,
    Reason::SellerMoved,
    Reason::ReplayUndeclared,
    Reason::NotAuthorized,
    Reason::TaskUnanswered,
];

/// One tenant's seller, with its open operations.
pub(super) struct Seller<'a> {
    pub(super) health: &'a SellerHealth,
    /// How many there are in each state.
    open: Vec<(&'a str, u64)>,
    waits: Vec<&'a Wait>,
    /// How many seconds its work is overdue, if that is worth a warning.
    pub(super) lateness: Option<u64>,
    has_moved_keys: bool,
}

pub(super) fn sellers<'a>(overview: &'a Overview, waits: &'a [Wait]) -> Vec<Seller<'a>> {
    let seller = |health: &'a SellerHealth| {
        let lateness = health
            .overdue_since
            .map(|since| seconds_between(since, overview.now))
            .filter(|late| *late >= LATE);
        let has_moved_keys =
            overview.key_moves.iter().any(|it| (&it.tenant, &it.seller) == (&health.tenant, &health.seller));
        (
            (&health.tenant, &health.seller),
            Seller { health, open: Vec::new(), waits: Vec::new(), lateness, has_moved_keys },
        )
    };
    let mut sellers: HashMap<_, _> = overview.sellers.iter().map(seller).collect();
    for queue in &overview.queues {
        sellers
            .entry((&queue.tenant, &queue.seller))
            .and_modify(|it| it.open.push((&queue.state, queue.count)));
    }
    for wait in waits {
        sellers.entry((&wait.tenant, &wait.seller)).and_modify(|it| it.waits.push(wait));
    }
    let mut sellers: Vec<_> = sellers.into_values().collect();
    let rank = |tone| ["bad", "warn", "good", "plain"].iter().position(|it| *it == tone);
    sellers.sort_by_cached_key(|it| {
        (rank(it.verdict().0), Reverse(it.health.completed), &it.health.tenant, &it.health.seller)
    });
    sellers
}

impl Seller<'_> {
    fn count(&self, states: &[State]) -> u64 {
        let is_wanted = |name: &str| states.is_empty() || states.iter().any(|state| state.as_str() == name);
        self.open.iter().filter(|(state, _)| is_wanted(state)).map(|(_, count)| count).sum()
    }

    fn in_doubt(&self) -> u64 {
        self.count(&[State::DispatchUncertain, State::TerminalResultPending])
    }

    fn waiting(&self, reason: Reason) -> Option<&Wait> {
        self.waits.iter().copied().find(|wait| wait.reason == reason)
    }

    /// The gravest thing that is wrong between us and it.
    pub(super) fn fault(&self) -> Option<&Wait> {
        FAULTS.into_iter().find_map(|reason| self.waiting(reason))
    }

    /// Its tone and its words. An order that waits for us is no mark against it.
    fn verdict(&self) -> (&'static str, &'static str) {
        if let Some(fault) = self.fault() {
            return ("bad", words::reason(fault.reason).0);
        }
        let findings = [
            (self.health.disputed > 0, "bad", "Disputes"),
            (self.lateness.is_some(), "bad", "Work overdue"),
            (self.count(&[State::NeedsReview]) > 0, "warn", "Needs review"),
            (self.has_moved_keys, "warn", "Keys moved"),
            (self.in_doubt() > 0, "warn", "Outcomes in doubt"),
            (self.waiting(Reason::SellerBusy).is_some(), "warn", "Asks us to wait"),
            (self.health.without_effect > self.health.completed, "warn", "Mostly not completing"),
            (self.health.completed > 0, "good", "Healthy"),
        ];
        findings
            .into_iter()
            .find(|(holds, ..)| *holds)
            .map_or(("plain", "No recent outcome"), |(_, tone, words)| (tone, words))
    }

    /// The list of its operations.
    pub(super) fn link(&self, visit: &Visit) -> String {
        let tenant = visit.has_several_tenants().then_some(("tenant", self.health.tenant.as_str()));
        link(OPERATIONS, [("seller", self.health.seller.as_str())].into_iter().chain(tenant))
    }
}

/// `since` says from when the settlements are counted.
pub(super) fn seller_card(visit: &Visit, sellers: &[Seller<'_>], since: &str) -> Markup {
    let figure = |n: u64| html! { span.faint[n == 0] { (number(n)) } };
    let row = |it: &Seller<'_>| {
        let ((tone, words), SellerHealth { tenant, seller, .. }) = (it.verdict(), it.health);
        [
            html! { a.id href=(it.link(visit)) { (seller) } },
            pill(tone, words),
            html! { a href=(link(HOME, [("tenant", tenant.as_str())])) { (tenant) } },
            figure(it.count(&[])),
            figure(it.in_doubt()),
            figure(it.count(&[State::NeedsReview])),
            figure(it.health.disputed),
            figure(it.health.completed),
            figure(it.health.without_effect),
        ]
    };
    let headings = [
        "Seller",
        "Health",
        visit.tenant_heading(),
        "#Open",
        "#In doubt",
        "#In review",
        "#Disputed",
        "#Completed",
        "#No effect",
    ];
    let aside = html! {
        @if sellers.len() > MAX_SELLERS { "The " (MAX_SELLERS) " most worrying of " (number(sellers.len() as u64)) ". " }
        "Outcomes " (since)
    };
    let rows = sellers.iter().take(MAX_SELLERS).map(row);
    card(
        "Sellers",
        aside,
        if sellers.is_empty() { empty("Nothing has been ordered yet.") } else { table(headings, rows) },
    )
}
