//! Reading a seller's books in the way that it answers.

use adcp_ledger_protocol::{
    Failure::{self, *},
    client::{BuyPage, BuyQuery},
};
use axum::response::Response;
use serde_json::{Value, json};

use crate::mock::*;

const LIST: &str = "get_media_buys";

fn refuse(call: &Call, code: &str, message: &str) -> Response {
    let error = json!({"adcp_error": {"code": code, "message": message}});
    call.result(json!({"isError": true, "structuredContent": error}))
}

fn one_buy(call: &Call) -> Response {
    call.payload(json!({"media_buys": [{"media_buy_id": "b1"}]}))
}

async fn first_page(seller: &Seller, ids: &[&str]) -> Result<BuyPage, Failure> {
    let account = json!({"account_id": "acct-1"});
    seller.client().media_buys(BuyQuery { account: Some(&account), ids, cursor: None }).await
}

#[tokio::test]
async fn members_that_the_seller_refuses_are_left_out_from_then_on() {
    let seller = Seller::answering(LIST, |call| {
        let arguments = &call.body["params"]["arguments"];
        match ["pagination", "adcp_version", "adcp_major_version"]
            .iter()
            .find(|it| arguments.get(it).is_some())
        {
            Some(member) => {
                let text =
                    format!("1 validation error for call[{LIST}]\n{member}\n  Unexpected keyword argument");
                call.result(json!({"isError": true, "content": [{"type": "text", "text": text}]}))
            }
            None if arguments.get("account").is_some() => refuse(call, "UNSUPPORTED_FEATURE", "no"),
            None => call.payload(json!({"data": {"errors": null, "media_buys": [
                {"media_buy_id": "b1", "name": null, "confirmed_at": null},
                {"media_buy_id": "b2", "account": {"account_id": "another"}},
            ]}})),
        }
    })
    .await;
    let (client, account) = (seller.client(), json!({"account_id": "acct-1"}));
    for calls in [5, 6] {
        let page =
            client.media_buys(BuyQuery { account: Some(&account), ..BuyQuery::default() }).await.unwrap();
        assert_eq!(page.buys, [json!({"media_buy_id": "b1", "confirmed_at": null})]);
        assert_eq!((page.next, page.has_gaps, seller.calls(LIST).len()), (None, false, calls));
    }
}

#[tokio::test]
async fn a_wrong_account_is_never_left_out() {
    for code in ["ACCOUNT_NOT_FOUND", "INVALID_REQUEST"] {
        let seller = Seller::answering(LIST, move |call| refuse(call, code, "that account is closed")).await;
        assert_fails!(first_page(&seller, &[]).await, Refused { detail, .. } if detail.contains("is closed"));
        assert_eq!(seller.calls(LIST).len(), 1);
    }
}

#[tokio::test]
async fn a_refused_status_is_left_out_and_is_a_gap_if_live_buys_could_hide_in_it() {
    for (refused, has_gaps) in [("pending_creatives", false), ("pending_", true)] {
        let seller = Seller::answering(LIST, move |call| match call.raw.contains(refused) {
            true => refuse(call, "VALIDATION_ERROR", "status_filter must be one of 'active', 'paused'"),
            false => one_buy(call),
        })
        .await;
        let page = first_page(&seller, &[]).await.unwrap();
        assert_eq!((page.buys.len(), page.has_gaps), (1, has_gaps));
    }
}

#[tokio::test]
async fn advice_beside_a_list_hides_nothing_and_an_outage_may() {
    let inside = "media_buys[].packages[p1].targeting_overlay";
    for (error, paging, has_gaps) in [
        (json!({"code": "PLACE_TARGET_UNAVAILABLE"}), json!({"has_more": true, "cursor": "2"}), false),
        (json!({"code": "SERVICE_UNAVAILABLE", "field": inside}), Value::Null, false),
        (json!({"code": "SERVICE_UNAVAILABLE"}), Value::Null, true),
        (json!({"code": "X_SHARD_DOWN"}), Value::Null, true),
        (json!({"code": "PLACE_TARGET_UNAVAILABLE"}), json!({"has_more": true}), true),
    ] {
        let next = paging["cursor"].as_str().map(str::to_owned);
        let page = json!({"media_buys": [{"media_buy_id": "b1"}], "errors": [error], "pagination": paging});
        let seller = Seller::answering(LIST, move |call| call.payload(page.clone())).await;
        let page = first_page(&seller, &[]).await.unwrap();
        assert_eq!((page.buys.len(), page.next, page.has_gaps), (1, next, has_gaps), "{error}");
    }
}

#[tokio::test]
async fn an_empty_list_beside_a_refusal_is_no_list() {
    let page = json!({"media_buys": [], "errors": [{"code": "AUTH_REQUIRED", "message": "who?"}]});
    let seller = Seller::answering(LIST, move |call| call.payload(page.clone())).await;
    assert_fails!(first_page(&seller, &[]).await, Unauthenticated(detail) if detail.contains("who?"));
}

#[tokio::test]
async fn an_unknown_buy_is_an_empty_page_that_may_hide_the_others_asked_for() {
    let seller = Seller::answering(LIST, |call| refuse(call, "MEDIA_BUY_NOT_FOUND", "")).await;
    for (ids, has_gaps) in [(&["b1"][..], false), (&["b1", "b2"], true)] {
        let page = first_page(&seller, ids).await.unwrap();
        assert_eq!((page.buys.len(), page.has_gaps), (0, has_gaps));
    }
}

#[tokio::test]
async fn a_missing_tool_is_named_with_the_one_that_the_seller_has() {
    let seller = Seller::start(|call| match call.name.as_str() {
        "tools/list" => Some(call.result(json!({"tools": [{"name": "create_media_buy"}]}))),
        BUY | LIST => Some(call.unknown_tool()),
        _ => None,
    })
    .await;
    assert_fails!(first_page(&seller, &[]).await, NoSuchTool { instead: None, .. });
    let failure = seller.client().write(buy()).await.unwrap_err();
    assert_eq!(failure.to_string(), "the seller has no tool buy_products; it has create_media_buy");
}

#[tokio::test]
async fn a_relayed_read_is_touched_in_neither_direction() {
    let seller = Seller::answering(LIST, |call| call.payload(json!({"data": {"a": null}}))).await;
    let reply = seller.client().relay(LIST, FROZEN.as_bytes()).await.unwrap();
    let message: serde_json::Value = serde_json::from_slice(&reply.raw).unwrap();
    assert_eq!(message["result"]["structuredContent"], json!({"data": {"a": null}}));
    assert!(seller.calls(LIST)[0].raw.contains(FROZEN));
}
