//! Every write tool of every release, over both transports.

use adcp_ledger_core::{Error, NewOperation, Source, State, protocol::Release};
use adcp_ledger_sandbox::samples;
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, World, world::result};

fn write(tool: &str, natural_key: &str, mut request: Value) -> NewOperation {
    request.as_object_mut().unwrap().remove("idempotency_key");
    let mut new = NewOperation::new(SELLER, natural_key, request);
    new.tool = Some(tool.into());
    new
}

fn sample(tool: &str, behaviour: &str) -> Value {
    let mut request = samples::request(Release::V3_2.tool(tool).unwrap());
    request["context"] = json!({ "sandbox": behaviour });
    request
        .as_object_mut()
        .unwrap()
        .retain(|name, _| !["purchase_order_ref", "po_number"].contains(&name.as_str()));
    request
}

#[tokio::test]
async fn every_tool_settles_a_valid_request_and_refuses_an_invalid_one() {
    let variants = Release::ALL.map(|release| (release, false)).into_iter().chain([(Release::V3_2, true)]);
    for (release, a2a) in variants {
        let setup = Setup::default().seller(move |seller| seller.endpoint.release = release).without_worker();
        let setup = setup.sandbox(|seller| seller.releases = vec![release]);
        let world = if a2a { setup.a2a() } else { setup }.start().await;
        for tool in release.tools() {
            let (name, request) = (tool.name(), samples::request(tool));
            let mut invalid = write(name, name, request.clone());
            invalid.request["idempotency_key"] = json!(7);
            let Err(Error::Invalid(violations)) = world.ledger.stage(&world.buyer, name, invalid).await
            else {
                panic!("{tool:?}")
            };
            assert_eq!(violations[0].pointer, "/request/idempotency_key");

            let operation = world.send(name, write(name, name, request)).await;
            assert!(operation.is(State::Completed), "{tool:?}\n{}", world.story(name).await);
        }
        let count = release.tools().count();
        assert_eq!((world.sandbox.totals().writes, world.all_events().await.len()), (count, count));
    }
}

#[tokio::test]
async fn a_tool_that_the_sellers_release_lacks_is_refused() {
    let world = Setup::default()
        .seller(|seller| seller.endpoint.release = Release::V3_1)
        .without_worker()
        .start()
        .await;
    let error = world.ledger.stage(&world.buyer, "op", world.order("sync-1")).await.unwrap_err();
    assert_eq!(error.to_string(), "invalid: /tool: is not a write tool of AdCP 3.1");
}

#[tokio::test]
async fn each_tool_with_its_own_identity_converges_across_callback_and_poll() {
    let world = Setup::default().without_worker().start().await;
    let tools = [
        "buy_products",
        "accept_proposal",
        "create_media_buy",
        "control_media_buy",
        "update_media_buy",
        "sync_creatives",
    ];
    for tool in tools {
        assert!(!world.send(tool, write(tool, tool, sample(tool, "async"))).await.is(State::Failed));
        let by_callback = world.reaches(tool, State::Completed).await;
        assert_eq!(by_callback.source, Some(Source::Callback), "{tool}");

        let client = adcp_ledger_core::protocol::client::Client::new(world.seller.endpoint.clone());
        let answer = client
            .poll(by_callback.seller_task_id.as_deref().unwrap(), by_callback.account.as_ref())
            .await
            .unwrap();
        assert!(
            !world.ledger.record_poll(&world.buyer, tool, answer.clone()).await.unwrap().disputed,
            "{tool}"
        );

        let mut other_terms = answer;
        let result = &mut other_terms.payload.as_mut().unwrap()["result"];
        match tool {
            "sync_creatives" => result["creatives"][0]["action"] = json!("unchanged"),
            _ => result["revision"] = json!(99),
        }
        assert!(world.ledger.record_poll(&world.buyer, tool, other_terms).await.unwrap().disputed, "{tool}");
    }
    assert_eq!(world.sandbox.total_purchases(), 3);
}

#[tokio::test]
async fn a_commitment_that_contradicts_itself_or_the_request_settles_nothing() {
    let world = Setup::default().without_worker().start().await;
    type Fault = fn(&mut Value);
    let faults: [(Fault, &str); 5] = [
        (|it| it["accepted_proposal"]["media_buy_id"] = json!("other"), "names another media buy"),
        (|it| it["purchase_bindings"][1]["purchase_index"] = json!(0), "cover each purchase once"),
        (
            |it| it["purchase_bindings"][1]["package_id"] = it["purchase_bindings"][0]["package_id"].clone(),
            "cover each purchase once",
        ),
        (|it| drop(it["purchase_bindings"].as_array_mut().unwrap().pop()), "cover each purchase once"),
        (|it| *it = samples::commitment(&samples::buy("x"), "mb"), "not the request's"),
    ];
    for (n, (fault, why)) in faults.into_iter().enumerate() {
        let order = format!("manual-{n}");
        world.send(&order, NewOperation::new(SELLER, &order, samples::large_buy(&order))).await;
        world.sandbox.finish_silently(&order, adcp_ledger_sandbox::Outcome::Completed).unwrap();
        let mut callback = world.sandbox.callback(&order).unwrap();
        fault(&mut callback.body["result"]);
        assert_eq!(world.sandbox.send(&callback).await.unwrap(), 503);
        assert!(world.story(&order).await.contains(why), "{}", world.story(&order).await);
    }
}

#[tokio::test]
async fn changes_are_never_held_up_by_the_natural_key_and_a_stale_revision_fails() {
    let world = World::start().await;
    let buy = world.buy("sync-1").await.media_buy_id.unwrap();
    let control = async |id: &str, revision: u32, paused: bool| {
        let request = json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_id": buy, "revision": revision, "paused": paused});
        world.send(id, write("control_media_buy", "sync-1", request)).await
    };
    // There and back again is three operations with three keys.
    for (id, revision, paused) in [("pause", 1, true), ("unpause", 2, false), ("pause-again", 3, true)] {
        assert_eq!(result(&control(id, revision, paused).await)["revision"], revision + 1);
    }
    let stale = control("stale", 1, false).await;
    assert_eq!((stale.is(State::Failed), stale.error.unwrap().code()), (true, "CONFLICT"));
    assert_eq!(world.sandbox.audit().len(), 5);
}

#[tokio::test]
async fn a_change_in_doubt_is_completed_by_a_buy_that_shows_it() {
    let world = Setup::default().quick_review().start().await;
    let buy = world.buy("sync-1").await.media_buy_id.unwrap();
    let request = json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_id": buy, "revision": 1, "paused": true, "context": {"sandbox": "garble"}});
    world.send("pause", write("control_media_buy", "sync-1", request)).await;
    assert_eq!(
        world.reaches("pause", State::Completed).await.source,
        Some(adcp_ledger_core::Source::Readback)
    );
}
