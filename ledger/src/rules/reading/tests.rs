//! What sellers' payloads are taken to say.

use serde_json::json;

use super::*;
use crate::{
    Caller, NewOperation, Role,
    rules::{
        ids::OperationKey,
        request::{Setting, freeze},
    },
};

fn seller() -> Seller {
    Seller::new("news", "https://sales.example/mcp".parse().unwrap())
}

fn staged(tool: &str, mut request: Value) -> Snapshot {
    request["account"] = json!({"account_id": "acct-1"});
    let mut new = NewOperation::new("news", "order-1", request);
    new.tool = Some(tool.into());
    let setting = Setting {
        key: OperationKey(uuid::Uuid::from_u128(1)),
        seed: [0; 32],
        request_key: uuid::Uuid::max(),
        caller: &Caller::new("agent", "acme", Role::Buyer),
        id: "op-1",
        seller: &seller(),
        accounts: new.accounts(),
        buys_account: None,
        packages: None,
        public_url: None,
        now: Timestamp::UNIX_EPOCH,
    };
    freeze(new, setting).unwrap().snapshot
}

fn purchase() -> Snapshot {
    let request = json!({
        "brand": {"domain": "advertiser.example"},
        "start_time": "asap",
        "end_time": "2099-01-01T00:00:00Z",
        "packages": [{"product_id": "display", "pricing_option_id": "cpm", "budget": 1000}],
    });
    staged("create_media_buy", request)
}

fn word(snapshot: &Snapshot, channel: Channel, payload: &Value) -> Word {
    let reply = Reply { raw: payload.to_string().into(), payload: Some(payload.clone()), ..Reply::default() };
    match snapshot.hear(&seller(), channel, Ok(reply)).unwrap().input {
        Input::Observed(seen) => seen.word,
        other => panic!("{other:?}"),
    }
}

/// Each payload, as the reply to an attempt, must be read as the word that begins with the text beside it.
fn assert_replies(snapshot: &Snapshot, cases: &[(Value, &str)]) {
    for (payload, expected) in cases {
        let found = format!("{:?}", word(snapshot, Channel::Reply { attempt: 1 }, payload));
        assert!(found.starts_with(expected), "{payload} was read as {found}");
    }
}

fn success(more: Value) -> Value {
    let mut result = json!({
        "status": "completed", "media_buy_id": "b1", "revision": 1, "confirmed_at": "2030-01-01T00:00:00Z",
        "packages": [{"package_id": "p1"}],
    });
    result.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    result
}

fn errors(code: &str) -> Value {
    json!([{"code": code, "message": "In the seller's words"}])
}

#[test]
fn a_blemish_that_commits_nothing_voids_nothing() {
    assert_replies(
        &purchase(),
        &[
            (success(json!({})), "Completed"),
            (success(json!({"creative_deadline": null, "errors": null})), "Completed"),
            (success(json!({"errors": errors("UNSUPPORTED_FEATURE")})), "Completed"),
            (json!({"data": success(json!({}))}), "Completed"),
        ],
    );
}

#[test]
fn what_is_pending_or_unclear_proves_no_effect_and_no_lack_of_one() {
    let anothers = json!({"adcp_ledger": {"operation": uuid::Uuid::from_u128(2)}});
    assert_replies(
        &purchase(),
        &[
            (json!({"status": "submitted", "task_id": "t1"}), "Open(Submitted)"),
            (success(json!({"confirmed_at": null})), "Unconfirmed"),
            (json!({"media_buy_id": "b1", "status": "pending_approval"}), "Unconfirmed"),
            (success(json!({"media_buy_id": ""})), "Unusable"),
            (json!({"media_buy_id": "b1", "errors": errors("BUDGET_TOO_LOW")}), "Unusable"),
            (json!({"status": "completed", "errors": errors("BUDGET_TOO_LOW")}), "Equivocal"),
            (json!({"errors": errors("BUDGET_TOO_LOW")}), "Ended { state: Failed"),
            (success(json!({"context": anothers})), "Irrelevant"),
        ],
    );
}

#[test]
fn a_change_is_not_completed_by_a_result_that_contradicts_it() {
    assert_replies(
        &staged("update_media_buy", json!({"media_buy_id": "b1", "canceled": true})),
        &[
            (success(json!({"media_buy_status": "canceled"})), "Completed"),
            (success(json!({"media_buy_status": "active"})), "Unusable"),
            (success(json!({"media_buy_status": "canceled", "media_buy_id": "b2"})), "Unusable"),
            (success(json!({"media_buy_status": "active", "implementation_date": null})), "Unconfirmed"),
        ],
    );
}

#[test]
fn a_poll_reads_as_the_reply_would_unless_the_poll_itself_failed() {
    let mut snapshot = purchase();
    std::sync::Arc::make_mut(&mut snapshot.op).seller_task_id = Some("t1".into());
    let poll = |payload| word(&snapshot, Channel::Poll { epoch: 0 }, &payload);
    let result = success(json!({}));
    assert_eq!(
        poll(json!({"task_id": "t1", "status": "completed", "result": result})),
        word(&snapshot, Channel::Reply { attempt: 1 }, &result)
    );
    for failed in [
        json!({"task_id": "t2", "status": "completed", "result": result}),
        json!({"task_id": "t1", "status": "failed", "errors": errors("REFERENCE_NOT_FOUND")}),
    ] {
        assert!(matches!(poll(failed.clone()), Word::Silent { .. }), "{failed}");
    }
}
