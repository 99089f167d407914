//! Lists of operations, at a cost that does not grow with the ledger.

use std::cmp::Reverse;

use adcp_ledger_protocol::Release;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    Error, OperationView, Queries, State, Tenants,
    rules::ids::is_plain_text,
    rules::snapshot::Snapshot,
    store::lists::{Listed, Selection},
};

/// Which operations to list. Every filter that is set must match exactly.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// In this state.
    pub state: Option<State>,
    /// For this seller.
    pub seller: Option<String>,
    /// Of this AdCP tool.
    pub tool: Option<String>,
    /// Only of the tools that buy, unless `tool` names one.
    pub purchases: bool,
    /// Staged by this principal.
    pub staged_by: Option<String>,
    /// For the account with this `account_id`.
    pub account: Option<String>,
    /// Under this natural key.
    pub natural_key: Option<String>,
    /// That created or change this media buy.
    pub media_buy_id: Option<String>,
    /// Under this purchase order.
    pub purchase_order_ref: Option<String>,
    /// With, or without, an open dispute.
    pub disputed: Option<bool>,
    /// Settled at or after this time.
    pub settled_from: Option<Timestamp>,
    /// Settled before this time.
    pub settled_to: Option<Timestamp>,
    /// The `next_cursor` of the page before, under the same filters.
    pub cursor: Option<String>,
    /// The size of the page: [`Filter::DEFAULT_LIMIT`] if unset, and never above [`Filter::MAX_LIMIT`].
    /// A page of large results ends sooner.
    pub limit: Option<usize>,
}

impl Filter {
    /// The size of a page unless one is asked for.
    pub const DEFAULT_LIMIT: usize = 50;
    /// The largest page.
    pub const MAX_LIMIT: usize = 500;

    /// Each tool to list, where none is any.
    fn tools(&self) -> Vec<Option<&str>> {
        let purchases = Release::default().tools().filter(|tool| tool.is_purchase());
        match self.tool.as_deref() {
            None if self.purchases => purchases.map(|tool| Some(tool.name())).collect(),
            tool => vec![tool],
        }
    }

    /// Whether a text filter holds what no stored value can, such as the NUL that PostgreSQL refuses.
    fn matches_nothing(&self) -> bool {
        [
            &self.seller,
            &self.tool,
            &self.staged_by,
            &self.account,
            &self.natural_key,
            &self.media_buy_id,
            &self.purchase_order_ref,
        ]
        .into_iter()
        .flatten()
        .any(|text| !is_plain_text(text))
    }
}

/// One page of operations.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = OperationPage)]
pub struct Page {
    /// The operations, newest first.
    pub items: Vec<OperationView>,
    /// What fetches the next page. It is null on the last.
    pub next_cursor: Option<String>,
}

/// A place in a list: below this settlement time, if the list is in that order, and then below this key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor(Option<Timestamp>, Uuid);

impl Cursor {
    fn parse(text: &str) -> Option<Self> {
        let Some((key, micros)) = text.split_once('.') else { return Some(Self(None, text.parse().ok()?)) };
        let time = Timestamp::from_microsecond(micros.parse().ok().filter(|micros| *micros >= 0)?).ok()?;
        Some(Self(Some(time), key.parse().ok()?))
    }
}

impl std::fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}", self.1.simple())?;
        self.0.map_or(Ok(()), |time| write!(formatter, ".{}", time.as_microsecond()))
    }
}

/// The tenants as a query's argument, where null allows any.
pub(crate) fn tenant_names(tenants: &Tenants) -> Option<Vec<&str>> {
    match tenants {
        Tenants::All => None,
        Tenants::Named(names) => {
            Some(names.iter().map(String::as_str).filter(|it| is_plain_text(it)).collect())
        }
    }
}

/// The first time that PostgreSQL can hold which is not before `time`. Nothing settled before 1970.
fn storable(time: Timestamp) -> Timestamp {
    let micros = (time.max(Timestamp::UNIX_EPOCH).as_nanosecond() + 999) / 1000;
    Timestamp::from_nanosecond((micros * 1000).min(Timestamp::MAX.as_nanosecond())).unwrap_or(time)
}

impl Queries<'_> {
    /// One page of the tenants' operations, the last staged first. With `settled_from` or `settled_to`
    /// the last settled comes first. Following `next_cursor` repeats no operation, whatever is written meanwhile.
    pub async fn list(self, tenants: &Tenants, filter: &Filter) -> Result<Page, Error> {
        let is_ranged = filter.settled_from.or(filter.settled_to).is_some();
        let from = is_ranged.then(|| storable(filter.settled_from.unwrap_or(Timestamp::UNIX_EPOCH)));
        let top = match is_ranged {
            true => Cursor(Some(storable(filter.settled_to.unwrap_or(Timestamp::MAX))), Uuid::nil()),
            false => Cursor(None, Uuid::max()),
        };
        let below = match filter.cursor.as_deref().map(Cursor::parse) {
            None => top,
            Some(Some(cursor)) if cursor.0.is_some() == is_ranged => cursor.min(top),
            Some(_) => {
                return Err(Error::invalid("/cursor", "is not the next_cursor of a list with these filters"));
            }
        };
        if filter.matches_nothing() {
            return Ok(Page::default());
        }
        let limit = filter.limit.unwrap_or(Filter::DEFAULT_LIMIT).clamp(1, Filter::MAX_LIMIT);
        let natural_key = filter.natural_key.as_deref().map(crate::rules::natural_key::fold);
        let selection = |tool| Selection {
            tenants: tenant_names(tenants),
            seller: filter.seller.as_deref(),
            tool,
            state: filter.state.map(State::as_str),
            principal: filter.staged_by.as_deref(),
            account: filter.account.as_deref(),
            natural_key: natural_key.as_deref(),
            media_buy_id: filter.media_buy_id.as_deref(),
            purchase_order_ref: filter.purchase_order_ref.as_deref(),
            disputed: filter.disputed,
            settled_from: from,
            below: (below.0, below.1),
        };
        let selections: Vec<_> = filter.tools().into_iter().map(selection).collect();
        let lists = try_join_all(selections.iter().map(|it| self.ledger.store.list(it, limit + 1))).await?;
        let mut listed: Vec<_> = lists.into_iter().flatten().collect();
        listed.sort_by_key(|it| Reverse(Cursor(it.settled_at.filter(|_| is_ranged), it.key)));
        let mut items = self.views(&listed[..limit.min(listed.len())]).await?;
        let last = listed[..items.len()].last().filter(|_| listed.len() > items.len());
        let next_cursor =
            last.map(|last| Cursor(last.settled_at.filter(|_| is_ranged), last.key).to_string());
        // An operation may have moved on since its key was found.
        items.retain(|it| {
            filter.state.is_none_or(|state| it.is(state))
                && filter.disputed.is_none_or(|is| it.disputed == is)
        });
        Ok(Page { items, next_cursor })
    }

    /// Up to [`Filter::DEFAULT_LIMIT`] operations that have `text` in their id, natural key, purchase order, seller's
    /// task id or a media buy's id, whatever the letter case and any invisible characters. Exact matches come
    /// first, and then the newest.
    pub async fn search(self, tenants: &Tenants, text: &str) -> Result<Vec<OperationView>, Error> {
        if !is_plain_text(text) {
            return Ok(Vec::new());
        }
        self.views(&self.ledger.store.search(tenant_names(tenants), text, Filter::DEFAULT_LIMIT).await?).await
    }

    pub(super) async fn views(self, listed: &[Listed]) -> Result<Vec<OperationView>, Error> {
        let view = |(snapshot, error): (Snapshot, Option<Error>)| OperationView {
            unreadable: error.map(|error| error.to_string()),
            ..snapshot.view()
        };
        Ok(self.ledger.store.load_page(listed).await?.into_iter().map(view).collect())
    }
}
