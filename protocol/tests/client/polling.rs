//! Finding the tool that polls a task.

use adcp_ledger_protocol::Failure::*;
use serde_json::json;

use crate::mock::*;

#[tokio::test]
async fn a_poll_tool_on_a_later_page_gets_only_the_arguments_that_it_takes() {
    let seller = Seller::start(|call| match (call.name.as_str(), call.body["params"]["cursor"].as_str()) {
        ("tools/list", None) => Some(call.result(json!({"tools": [{"name": BUY}], "nextCursor": "2"}))),
        ("tools/list", _) => {
            let tool = json!({"name": "get_task", "inputSchema": {"properties": {"task_id": {}}}});
            Some(call.result(json!({"tools": [tool]})))
        }
        ("get_task", _) => {
            Some(call.payload(json!({"task_id": "a", "response_data": {"media_buy_id": "mb-1"}})))
        }
        _ => None,
    })
    .await;
    let client = seller.client();
    let reply = client.poll("a", Some(&json!({"account_id": "acct-1"}))).await.unwrap();
    assert_eq!(reply.payload, Some(json!({"task_id": "a", "result": {"media_buy_id": "mb-1"}})));
    assert_eq!(seller.calls("get_task")[0].body["params"]["arguments"], json!({"task_id": "a"}));
    assert_eq!(client.poll_tool().await.unwrap(), Some("get_task"));
    assert_eq!(client.offers(BUY).await.unwrap(), Some(true));
    assert_eq!(client.offers("get_media_buys").await.unwrap(), Some(false));
    assert_eq!(seller.calls("tools/list").len(), 2);
}

#[tokio::test]
async fn without_a_list_each_name_is_tried_and_the_one_that_works_is_remembered() {
    let seller = Seller::start(|call| match call.name.as_str() {
        "get_task_status" => Some(call.unknown_tool()),
        "tasks/get" => Some(call.error(-32601, json!(null))),
        // The task's own error is not the poll's.
        "tasks_get" => Some(call.payload(
            json!({"task_id": "a", "status": "failed", "errors": [{"code": "UNSUPPORTED_FEATURE"}]}),
        )),
        _ => None,
    })
    .await;
    let client = seller.client();
    assert_eq!(client.offers(BUY).await.unwrap(), None);
    for _ in 0..2 {
        let reply = client.poll("a", Some(&json!({"account_id": "acct-1"}))).await.unwrap();
        assert_eq!(reply.payload.unwrap()["status"], "failed");
    }
    let tried =
        ["get_task_status", "tasks/get", "tasks_get", "get_task"].map(|name| seller.calls(name).len());
    assert_eq!(tried, [1, 1, 2, 0]);
    let sent = &seller.calls("tasks_get")[0].body["params"]["arguments"];
    assert_eq!((&sent["include_result"], &sent["account"]["account_id"]), (&json!(true), &json!("acct-1")));
}

#[tokio::test]
async fn an_unknown_task_is_not_an_unknown_tool() {
    let missing =
        json!({"isError": true, "structuredContent": {"adcp_error": {"code": "REFERENCE_NOT_FOUND"}}});
    let seller = Seller::answering("get_task_status", move |call| call.result(missing.clone())).await;
    assert_eq!(seller.client().poll("a", None).await.unwrap().errors[0].code(), "REFERENCE_NOT_FOUND");
    assert_eq!(seller.client().poll_tool().await.unwrap(), Some("get_task_status"));
}

#[tokio::test]
async fn a_seller_with_no_poll_tool_is_reported_as_such() {
    let seller = Seller::start(|call| call.name.contains("task").then(|| call.unknown_tool())).await;
    assert_eq!(seller.client().poll_tool().await.unwrap(), None);
    assert_fails!(seller.client().poll("a", None).await, Broken { rpc_code: Some(-32601), .. });
}

#[tokio::test]
async fn an_endless_tool_list_is_cut_off_and_does_not_stop_polling() {
    let seller =
        Seller::answering("tools/list", |call| call.result(json!({"tools": [], "nextCursor": "more"}))).await;
    let client = seller.client();
    assert_fails!(client.offers(BUY).await, Broken { .. });
    assert_eq!(seller.calls("tools/list").len(), 100);
    assert!(client.poll("a", None).await.is_ok());
}
