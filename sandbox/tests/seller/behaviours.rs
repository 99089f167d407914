use adcp_ledger_protocol::TaskStatus;
use adcp_ledger_sandbox::{A2aVersion, Behaviour, Outcome};

use super::*;

/// Resends after a lost reply or a passing refusal, resumes each pause once, and follows tasks to their end.
async fn play(market: &Market, behaviour: Behaviour) {
    let order = behaviour.order(1);
    let request = market.staged(samples::buy(&order));
    let send = || market.send("buy_products", &request, None);
    let first = tokio::select! {
        reply = send() => reply.ok(),
        () = until(async || behaviour == Behaviour::Hang && market.seller.order(&order).is_some()) => None,
    };
    let first = first.filter(|reply| reply.errors.iter().all(|error| error.code() != "RATE_LIMITED"));
    let Some(mut reply) = (if first.is_some() { first } else { send().await.ok() }) else { return };
    let audit = market.seller.order(&order).unwrap();
    assert_eq!(audit.bodies, [request.to_string()], "{behaviour}");

    for id in &audit.a2a_task_ids {
        let state = |reply: &Reply| reply.native.as_ref().unwrap().state;
        for _ in 0..behaviour.pauses() {
            assert!(state(&reply).is_pause(), "{behaviour}");
            let resumed = market.send("buy_products", &request, Some(&reply)).await;
            reply = if let Ok(reply) = resumed { reply } else { market.client.get_task(id).await.unwrap() };
        }
        until(async || state(&market.client.get_task(id).await.unwrap()) != TaskStatus::Working).await;
        assert_eq!(market.seller.order(&order).unwrap().resumes.len(), usize::from(behaviour.pauses()));
    }
    let waits = matches!(behaviour, Behaviour::Manual | Behaviour::LostManual) || behaviour.awaits_approval();
    for id in audit.task_ids.iter().filter(|_| !waits) {
        until(async || market.poll(&json!({"task_id": id})).await["status"] != "submitted").await;
    }
    if behaviour == Behaviour::DoubleBook {
        until(async || market.seller.order(&order).unwrap().task_ids.len() == 2).await;
    }
}

#[tokio::test]
async fn each_behaviour_buys_as_often_as_it_says_on_every_transport() {
    let only = |version| SellerOptions { a2a_versions: vec![version], ..quick() };
    let wires = [
        (Transport::Mcp, quick()),
        (Transport::Mcp, SellerOptions { sessions: false, event_stream: true, ..quick() }),
        (Transport::A2a, only(A2aVersion::V0_3)),
        (Transport::A2a, only(A2aVersion::V1_0)),
        (Transport::A2a, SellerOptions { a2a_extension: true, ..quick() }),
    ];
    for (transport, options) in wires {
        let market = Market::open(transport, options).await;
        for &behaviour in Behaviour::ALL {
            play(&market, behaviour).await;
        }
        for &behaviour in Behaviour::ALL {
            let stuck = transport == Transport::Mcp && behaviour.pauses() > 0;
            let expected = if stuck { 0 } else { behaviour.purchases() };
            assert_eq!(
                market.seller.purchases(&behaviour.order(1)),
                expected,
                "{behaviour} on {transport:?}"
            );
        }
        assert_eq!(market.seller.totals().redirects_followed, 0);
    }
}

#[tokio::test]
async fn a_push_can_be_older_than_its_task() {
    for (order, state, artifacts) in
        [("late_artifact-1", TaskStatus::Completed, Some(2)), ("cancel_race-1", TaskStatus::Canceled, None)]
    {
        let market = Market::open(Transport::A2a, quick()).await;
        market.send("buy_products", &market.staged(samples::buy(order)), None).await.unwrap();
        let push = market.inbox.wait_for(|_| true).await;
        assert_eq!(push.headers["x-a2a-notification-token"], SECRET);
        let pushed = adcp_ledger_protocol::client::read_push(push.body, push.json).unwrap();
        assert_valid(Release::V3_2, "buy_products", &pushed.payload.unwrap());
        let pushed = pushed.native.unwrap();
        assert_eq!(
            (pushed.state, pushed.artifacts.as_array().map(Vec::len)),
            (TaskStatus::Completed, Some(1))
        );

        let now = market.client.get_task(pushed.id.as_deref().unwrap()).await.unwrap().native.unwrap();
        assert_eq!((now.state, now.artifacts.as_array().map(Vec::len)), (state, artifacts));
        assert!(now.revision > pushed.revision);
    }
}

#[tokio::test]
async fn a_manual_task_ends_once_and_only_when_told() {
    let market = Market::mcp().await;
    let submitted = market.buy("manual-1").await;
    assert_eq!(market.poll(&submitted).await["status"], "submitted");
    market.seller.finish("manual-1", Outcome::Completed).unwrap();
    let callback = market.inbox.wait_for(|_| true).await;
    assert_eq!(callback.json["result"], market.poll(&submitted).await["result"]);
    assert!(market.seller.finish("manual-1", Outcome::Completed).is_err());
    assert_eq!(market.seller.purchases("manual-1"), 1);
}

#[test]
fn a_seed_repeats_its_mix() {
    let mix = |seed| Behaviour::mix(seed, &[(Behaviour::Sync, 1), (Behaviour::Fail, 1)]).take(64);
    assert!(mix(1).eq(mix(1)) && mix(1).ne(mix(2)));
}

#[test]
fn the_docs_list_every_behaviour_and_option() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/sandbox.md")).unwrap();
    for behaviour in Behaviour::ALL {
        assert!(page.contains(&format!("| `{behaviour}` | {} |", behaviour.meaning())), "{behaviour}");
    }
    for option in json!(SellerOptions::default()).as_object().unwrap().keys() {
        assert!(page.contains(&format!("`{option}`")) || page.contains(&format!("--{option} ")), "{option}");
    }
}
