//! Asking a seller about some of one account's media buys.

use std::{collections::HashMap, time::Duration};

use adcp_ledger_protocol::{
    AdcpError, ErrorClass, Failure,
    client::{BuyQuery, Client},
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::sellers::gate::Pass;
use crate::{
    metrics::Metrics,
    rules::{
        media_buy::{LIVE, OVER, items},
        watch::{A_DAY, Report},
    },
};

const LIST: &str = "get_media_buys";
const DELIVERY: &str = "get_media_buy_delivery";
/// Enough for a seller with pages of two, or to find several ids that each fail a whole batch.
const MAX_CALLS: usize = 64;

/// What came of asking.
pub(crate) enum Answer<T> {
    Shown(HashMap<String, T>),
    /// A buy that is not here may just not have been reached.
    Partial(HashMap<String, T>),
    /// The seller has no such tool.
    Unsupported,
    /// The seller is up, and this tool is of no use.
    Refused(String),
    /// The seller cannot be asked anything now, and may have said for how long.
    Unavailable(String, Option<Duration>),
}

/// One account at one seller.
pub(crate) struct Asker<'a> {
    pub(crate) pass: &'a Pass,
    pub(crate) client: &'a Client,
    pub(crate) metrics: &'a Metrics,
    pub(crate) seller: &'a str,
    pub(crate) account: Option<&'a Value>,
}

/// One reply about some buys.
struct Page<T> {
    entries: Vec<(String, T)>,
    next: Option<String>,
    has_gaps: bool,
}

impl<T> Answer<T> {
    pub(crate) fn about(&self, id: &str) -> Option<&T> {
        if let Self::Shown(buys) | Self::Partial(buys) = self { buys.get(id) } else { None }
    }

    pub(crate) fn error(&self) -> Option<&str> {
        if let Self::Refused(why) | Self::Unavailable(why, _) = self { Some(why) } else { None }
    }

    pub(crate) fn failed(failure: Failure) -> Self {
        let (why, silent) = (failure.to_string(), || format!("the seller did not answer ({failure})"));
        match &failure {
            Failure::NoSuchTool { .. } => Self::Unsupported,
            Failure::Refused { error: Some(error), .. } if error.class() == ErrorClass::Outage => {
                Self::Unavailable(why, None)
            }
            Failure::Broken { .. } | Failure::Refused { .. } => Self::Refused(why),
            Failure::Unauthenticated(_) => Self::Unavailable(why, None),
            Failure::TurnedAway { retry_after, .. } => Self::Unavailable(why, *retry_after),
            Failure::Gateway { retry_after, .. } => Self::Unavailable(silent(), *retry_after),
            Failure::NotSent(_) | Failure::Lost(_) => Self::Unavailable(silent(), None),
        }
    }
}

impl Asker<'_> {
    /// What `get_media_buys` shows of these buys.
    pub(crate) async fn list<T>(&self, ids: &[&str], read: fn(&Value) -> T) -> Answer<T> {
        let page = |ids, cursor: Option<String>| async move {
            let query = BuyQuery { account: self.account, ids, cursor: cursor.as_deref() };
            let page = self.client.media_buys(query).await?;
            let entries = page.buys.iter().map(|buy| (id_of(buy).to_owned(), read(buy))).collect();
            Ok(Page { entries, next: page.next, has_gaps: page.has_gaps })
        };
        self.ask(LIST, ids, page).await
    }

    /// Lifetime delivery of these buys, each given with the start of its flight.
    ///
    /// Unasked, some sellers report only active buys and some only the last days. Others refuse a
    /// status filter or dates. So the filter is dropped if it is refused, and dates are added only if they are needed.
    pub(crate) async fn delivery(&self, buys: &[(&str, Timestamp)], now: Timestamp) -> Answer<Report> {
        let ids: Vec<_> = buys.iter().map(|(id, _)| *id).collect();
        let statuses = [&LIVE[..], &OVER].concat();
        let mut arguments = json!({ "status_filter": statuses });
        let mut answer = self.reports(&ids, &arguments).await;
        if matches!(answer, Answer::Refused(_)) {
            arguments = json!({});
            answer = self.reports(&ids, &arguments).await;
        }
        let is_short =
            |(id, start): &&(&str, Timestamp)| answer.about(id).is_some_and(|it| it.begins_after(*start));
        let (short, starts): (Vec<_>, Vec<_>) = buys.iter().filter(is_short).copied().unzip();
        let Some(start) = starts.into_iter().min() else { return answer };
        // The dates are the seller's own, in any time zone, and the last is exclusive.
        let day = |time: Timestamp| time.strftime("%F").to_string();
        arguments["start_date"] = day(start.max(Timestamp::UNIX_EPOCH) - A_DAY).into();
        arguments["end_date"] = day(now + A_DAY + A_DAY).into();
        match (&mut answer, self.reports(&short, &arguments).await) {
            (Answer::Shown(all) | Answer::Partial(all), Answer::Shown(whole) | Answer::Partial(whole)) => {
                all.extend(whole)
            }
            (_, unavailable @ Answer::Unavailable(..)) => return unavailable,
            _ => {}
        }
        answer
    }

    async fn reports<'i>(&self, ids: &'i [&'i str], arguments: &Value) -> Answer<Report> {
        let page = |ids: &'i [&'i str], cursor: Option<String>| async move {
            let mut arguments = arguments.clone();
            arguments["media_buy_ids"] = ids.into();
            if let Some(account) = self.account {
                arguments["account"] = account.clone();
            }
            if let Some(cursor) = cursor {
                arguments["pagination"]["cursor"] = cursor.into();
            }
            let is_unknown = |error: &AdcpError| error.code() == "MEDIA_BUY_NOT_FOUND";
            let page = match self.client.answer(DELIVERY, arguments).await {
                Err(Failure::Refused { error: Some(error), .. }) if is_unknown(&error) => {
                    return Ok(Page { entries: Vec::new(), next: None, has_gaps: ids.len() > 1 });
                }
                reply => reply?.payload.unwrap_or_default(),
            };
            if !page["media_buy_deliveries"].is_array() {
                return Err(Failure::Refused {
                    detail: format!("{DELIVERY} answered without a list"),
                    error: None,
                });
            }
            let entries = items(&page["media_buy_deliveries"]).iter().filter(|it| ids.contains(&id_of(it)));
            let paging = &page["pagination"];
            Ok(Page {
                entries: entries.map(|entry| (id_of(entry).to_owned(), Report::read(entry, &page))).collect(),
                next: paging["cursor"].as_str().filter(|_| paging["has_more"] != false).map(Into::into),
                has_gaps: false,
            })
        };
        self.ask(DELIVERY, ids, page).await
    }

    async fn ask<'i, T, F: Future<Output = Result<Page<T>, Failure>>>(
        &self,
        tool: &str,
        ids: &'i [&'i str],
        page: impl Fn(&'i [&'i str], Option<String>) -> F,
    ) -> Answer<T> {
        match self.client.offers(tool).await {
            Ok(Some(false)) => return Answer::Unsupported,
            // A list of tools that cannot be read is no reason not to ask.
            Ok(_) | Err(Failure::Broken { .. }) => {}
            Err(failure) => return Answer::failed(failure),
        }
        let (mut shown, mut pending, mut is_whole) = (HashMap::new(), vec![(ids, None)], true);
        for _ in 0..MAX_CALLS {
            let Some((ids, cursor)) = pending.pop() else { break };
            let page = match self.metrics.call(self.seller, "watch", self.pass.read(page(ids, cursor))).await
            {
                Ok(page) => page,
                Err(failure) => return Answer::failed(failure),
            };
            // A buy that the seller has forgotten must not hide the others.
            if page.has_gaps && page.entries.is_empty() && ids.len() > 1 {
                pending.extend(ids.chunks(ids.len().div_ceil(2)).map(|half| (half, None)));
                continue;
            }
            is_whole &= !page.has_gaps;
            shown.extend(page.entries);
            if page.next.is_some() && !ids.iter().all(|id| shown.contains_key(*id)) {
                pending.push((ids, page.next));
            }
        }
        if is_whole && pending.is_empty() { Answer::Shown(shown) } else { Answer::Partial(shown) }
    }
}

pub(crate) fn id_of(buy: &Value) -> &str {
    buy["media_buy_id"].as_str().unwrap_or_default()
}
