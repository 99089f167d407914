//! A real readback and a real delivery read at one seller.

use adcp_ledger_core::{Finding, Seller};
use adcp_ledger_protocol::{
    Failure,
    client::{BuyPage, BuyQuery, Client},
};
use serde_json::{Value, json};

use super::seller::refused_credential;
use crate::output::count;

const LIST: &str = "get_media_buys";
const DELIVERY: &str = "get_media_buy_delivery";

/// How well a seller's list of buys can end a doubt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readback {
    /// There is no list, or a buy could be missing from it.
    Unusable,
    /// The list is empty, so what it would show is not known.
    Untried,
    /// Buys are listed without `context`, and are told apart by their terms.
    Unmarked,
    Marked,
}

pub async fn check(seller: &Seller, client: &Client) -> (Readback, Vec<Finding>) {
    let configured = seller.accounts.iter().flatten().next().map(|id| json!({"account_id": id}));
    let account = match configured {
        Some(account) => Some(account),
        None => listed_account(client).await,
    };
    let page = client.media_buys(BuyQuery { account: account.as_ref(), ..BuyQuery::default() }).await;
    let (readback, finding) = match &page {
        Ok(page) => describe(client, page),
        Err(failure @ Failure::Unauthenticated(_)) => {
            return (Readback::Unusable, vec![refused_credential(failure)]);
        }
        Err(failure @ Failure::NoSuchTool { .. }) => {
            (Readback::Unusable, Finding::warning("readback", failure, "Ask the seller to offer it."))
        }
        Err(failure) if account.is_none() && failure.to_string().to_lowercase().contains("account") => {
            let remedy = "List your account ids in its `accounts`, so that one can be tried.";
            (Readback::Untried, Finding::warning("readback", failure, remedy))
        }
        Err(failure) => {
            let remedy = "Ask the seller why it does not list this credential's media buys.";
            (Readback::Unusable, Finding::failure("readback", failure, remedy))
        }
    };
    let buy = page.ok().and_then(|page| Some(page.buys.last()?["media_buy_id"].clone()));
    (readback, vec![finding, delivery(client, account, buy).await])
}

async fn listed_account(client: &Client) -> Option<Value> {
    client.offers("list_accounts").await.ok()?.filter(|is_offered| *is_offered)?;
    let listed = client.answer("list_accounts", json!({})).await.ok()?.payload?;
    Some(json!({"account_id": listed["accounts"][0]["account_id"].as_str()?}))
}

fn describe(client: &Client, page: &BuyPage) -> (Readback, Finding) {
    let more = if page.next.is_some() { " on its first page" } else { "" };
    let mut detail = format!("it lists {}{more}", count(page.buys.len() as u64, "media buy"));
    let without: Vec<_> = client.wording(LIST).without.into_iter().collect();
    if !without.is_empty() {
        detail += &format!(" if asked without {}", without.join(", "));
    }
    if page.has_gaps {
        let remedy = "Ask the seller for a whole list: in every status, with a cursor, and without errors.";
        return (
            Readback::Unusable,
            Finding::warning("readback", format!("{detail}, and may leave some out"), remedy),
        );
    }
    let (readback, shows) = match page.buys.iter().any(|buy| buy["context"].is_object()) {
        _ if page.buys.is_empty() => (Readback::Untried, ""),
        true => (Readback::Marked, ", with their context"),
        false => (Readback::Unmarked, "; none shows a context"),
    };
    (readback, Finding::ok("readback", detail + shows))
}

async fn delivery(client: &Client, account: Option<Value>, buy: Option<Value>) -> Finding {
    const CHECK: &str = "delivery";
    let members = [("account", account), ("media_buy_ids", buy.as_ref().map(|id| json!([id])))];
    let arguments: Value = members.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let arguments = if arguments.is_object() { arguments } else { json!({}) };
    let remedy = "Ask the seller for delivery reports. Until then no spend is shown for its buys.";
    match client.answer(DELIVERY, arguments).await {
        Ok(reply) => match reply.payload.unwrap_or_default()["media_buy_deliveries"].as_array() {
            None => Finding::warning(CHECK, format!("{DELIVERY} answered without a report"), remedy),
            Some(reports) if reports.iter().any(|it| it["totals"]["spend"].is_number()) => {
                Finding::ok(CHECK, "it reports a buy's spend")
            }
            Some(_) => Finding::ok(CHECK, "it answers, with no spend to report yet"),
        },
        Err(failure) => Finding::warning(CHECK, failure, remedy),
    }
}
