//! A seller's books: its media buys, a page at a time.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    extract::{items, take},
    link::Link,
};
use crate::{AdcpError, ErrorClass, Failure, Reply, dialect::Complaint};

const TOOL: &str = "get_media_buys";
/// A list shows only active buys unless it is asked for more.
const STATUSES: [&str; 7] =
    ["pending_creatives", "pending_start", "active", "paused", "completed", "rejected", "canceled"];
/// What a seller that refuses one of those may have instead.
const OLDER_STATUSES: [&str; 2] = ["pending_activation", "pending_approval"];
const STATUSES_LIFE: Duration = Duration::from_secs(3600);
const MAX_PAGE: usize = 100;
/// What a seller sends unasked.
const USUAL_PAGE: usize = 50;
/// Parts of the codes of errors about something inside a buy, which is listed all the same.
const ADVICE: [&str; 4] = ["TARGET", "CREATIVE", "SNAPSHOT", "AUDIENCE"];

/// Which media buys to list.
#[derive(Debug, Clone, Copy, Default)]
pub struct BuyQuery<'a> {
    /// The account. A seller that takes none is asked without it, and buys that name another are left out.
    pub account: Option<&'a Value>,
    /// Only these buys. Empty means all, in every status.
    pub ids: &'a [&'a str],
    /// The `next` of the page before.
    pub cursor: Option<&'a str>,
}

/// One page of media buys.
#[derive(Debug, Clone, Default)]
pub struct BuyPage {
    /// Each has a `media_buy_id`. Nulls are gone, except a `confirmed_at` that says "not yet".
    pub buys: Vec<Value>,
    /// The cursor of the next page.
    pub next: Option<String>,
    /// Whether a buy may be missing that no later page will show. A miss then proves nothing.
    pub has_gaps: bool,
    /// The JSON-RPC message exactly as it arrived.
    pub raw: Bytes,
}

impl Link {
    pub async fn media_buys(&self, query: BuyQuery<'_>) -> Result<BuyPage, Failure> {
        let mut statuses = self.statuses.peek().unwrap_or_else(|| Arc::new(STATUSES.into()));
        let mut outcome = self.list(query, &statuses).await;
        let blames_a_status =
            |it: Complaint| it.names("status_filter") || STATUSES.iter().any(|s| it.names(s));
        if query.ids.is_empty() && Complaint::of(&outcome).is_some_and(blames_a_status) {
            self.statuses.forget(&statuses);
            statuses = self.statuses.get(|| self.try_each_status(query.account)).await?;
            outcome = self.list(query, &statuses).await;
        }
        if let Some(complaint) = Complaint::of(&outcome) {
            if complaint.code() == Some("MEDIA_BUY_NOT_FOUND") && !query.ids.is_empty() {
                // One buy that the seller has forgotten may have hidden the others.
                return Ok(BuyPage {
                    has_gaps: query.ids.len() > 1,
                    raw: outcome?.raw,
                    ..BuyPage::default()
                });
            }
            let lists_none =
                |reply: &Reply| reply.payload.as_ref().is_some_and(|it| it["media_buys"].is_array());
            let is_advice = complaint.error.as_ref().is_some_and(|error| is_advice(&error.to_value(), &[]));
            if !(is_advice && outcome.as_ref().is_ok_and(lists_none)) {
                return Err(self.refusal(TOOL, &complaint, outcome).await);
            }
        }
        let reply = outcome?;
        if !reply.payload.as_ref().is_some_and(|page| page["media_buys"].is_array()) {
            return Err(Failure::Refused { detail: format!("{TOOL} answered without a list"), error: None });
        }
        let account = query.account.map(|account| self.current_account(account));
        let mut page = read_page(BuyQuery { account: account.as_ref(), ..query }, reply);
        let has = |status| statuses.contains(&status);
        let shows_live_buys =
            has("active") && has("paused") && (has("pending_start") || has("pending_activation"));
        page.has_gaps |= query.ids.is_empty() && !shows_live_buys;
        Ok(page)
    }

    async fn list(&self, query: BuyQuery<'_>, statuses: &[&str]) -> Result<Reply, Failure> {
        let mut arguments = json!({});
        if let Some(account) = query.account {
            arguments["account"] = account.clone();
        }
        if !query.ids.is_empty() {
            arguments["media_buy_ids"] = query.ids.into();
        } else if !statuses.is_empty() {
            arguments["status_filter"] = statuses.into();
        }
        if query.ids.is_empty() || query.ids.len() > USUAL_PAGE {
            arguments["pagination"]["max_results"] = MAX_PAGE.into();
        }
        if let Some(cursor) = query.cursor {
            arguments["pagination"]["cursor"] = cursor.into();
        }
        self.read(TOOL, arguments).await
    }

    /// A refusal names the statuses that it wants as often as the one that it does not, so each is tried alone.
    async fn try_each_status(
        &self,
        account: Option<&Value>,
    ) -> Result<(Vec<&'static str>, Duration), Failure> {
        let mut accepted = Vec::new();
        for status in STATUSES.into_iter().chain(OLDER_STATUSES) {
            let outcome = self.list(BuyQuery { account, ..BuyQuery::default() }, &[status]).await;
            match Complaint::of(&outcome) {
                Some(it) if it.names("status_filter") || it.names(status) => {}
                Some(it) => return Err(self.refusal(TOOL, &it, outcome).await),
                None => accepted.push(outcome.map(|_| status)?),
            }
        }
        Ok((accepted, STATUSES_LIFE))
    }
}

fn read_page(query: BuyQuery<'_>, reply: Reply) -> BuyPage {
    let mut page = reply.payload.unwrap_or_default();
    let mut buys = if let Value::Array(buys) = take(&mut page, "media_buys") { buys } else { Vec::new() };
    let listed = buys.len();
    buys.retain(|buy| buy["media_buy_id"].as_str().is_some_and(|id| !id.is_empty()));
    let is_harmless = |error: &Value| {
        is_advice(error, &buys) || (error["code"] == "MEDIA_BUY_NOT_FOUND" && !query.ids.is_empty())
    };
    let paging = &page["pagination"];
    let cursor = paging["cursor"].as_str().or(paging["next_cursor"].as_str()).filter(|it| !it.is_empty());
    let has_more = paging["has_more"].as_bool().unwrap_or(cursor.is_some());
    let next = cursor.filter(|cursor| has_more && Some(*cursor) != query.cursor).map(str::to_owned);
    let has_gaps = buys.len() < listed
        || !items(&page["errors"]).iter().all(is_harmless)
        || (has_more && next.is_none());
    let asked = query.account.and_then(|account| account["account_id"].as_str());
    buys.retain(|buy| match query.ids {
        [] => asked.zip(buy["account"]["account_id"].as_str()).is_none_or(|(asked, own)| asked == own),
        ids => ids.iter().any(|id| buy["media_buy_id"] == *id),
    });
    BuyPage { buys, next, has_gaps, raw: reply.raw }
}

/// Whether an error beside a list is about a part of a buy, as opposed to buys that are not in it.
fn is_advice(error: &Value, buys: &[Value]) -> bool {
    let Some(class) = AdcpError::parse(error).as_ref().map(AdcpError::class) else { return false };
    let field = error["field"].as_str().unwrap_or_default();
    let subject = &error["details"]["media_buy_id"];
    let code = error["code"].as_str().unwrap_or_default();
    (field.starts_with("media_buys[") && field.contains("].packages["))
        || buys.iter().any(|buy| buy["media_buy_id"] == *subject)
        || (class == ErrorClass::Refused && ADVICE.iter().any(|part| code.contains(part)))
}
