//! Sellers' keys: found, rotated, revoked, moved and out of reach.

use super::*;
use crate::support::tap::Tap;

fn counter(ledger: &Ledger, name: &str) -> u64 {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, ledger.metrics()).unwrap();
    let series = format!("adcp_ledger_{name}_total{{seller=\"{SELLER}\"}} ");
    text.lines().find_map(|line| line.strip_prefix(&series)).map_or(0, |count| count.parse().unwrap())
}

#[tokio::test]
async fn keys_are_discovered_once_and_a_rotation_in_mid_task_costs_one_fetch() {
    let world = quiet().start().await;
    assert_eq!(world.seller.jwks_url, None);
    let ledger = world.fresh();
    let origin = receiver(&world, &ledger).await;
    world.buy(ORDER).await;
    let fresh = || Post::of(&world.sandbox, &world.sandbox.callback(ORDER).unwrap());
    for _ in 0..3 {
        assert_eq!(fresh().at(&origin).send().await, "200");
    }
    assert_eq!((world.sandbox.totals().key_fetches, counter(&ledger, "first_seen_keys")), (1, 1));

    world.sandbox.rotate_key();
    world.sandbox.retire_old_keys();
    world.sandbox.finish_silently(ORDER, Outcome::Completed).unwrap();
    assert_settles(&world, fresh().at(&origin)).await;
    assert_eq!((world.sandbox.totals().key_fetches, counter(&ledger, "first_seen_keys")), (2, 2));
    assert_eq!(counter(&ledger, "key_location_changes"), 0);

    let replica = world.fresh();
    assert_eq!(fresh().at(&receiver(&world, &replica).await).send().await, "200");
    assert_eq!(counter(&replica, "first_seen_keys"), 0, "a key is new only once in a deployment");
}

#[tokio::test]
async fn a_revoked_key_is_refused_though_it_is_still_published() {
    let world = quiet().start().await;
    let callback = finished(&world, ORDER).await;
    let (stolen, key_id) = (Post::of(&world.sandbox, &callback), world.sandbox.key_id());
    world.sandbox.rotate_key();
    world.sandbox.revoke_key(&key_id);
    assert_eq!(stolen.send().await, "401 webhook_signature_key_revoked");
    assert_unsettled(&world, &["webhook_signature_key_revoked"]).await;
    assert_settles(&world, Post::of(&world.sandbox, &callback)).await;
}

#[tokio::test]
async fn a_failed_fetch_asks_the_seller_to_try_again() {
    let world = quiet().start().await;
    let genuine = Post::of(&world.sandbox, &finished(&world, ORDER).await);
    world.sandbox.go_down().await;
    assert_eq!(genuine.send().await, "503 unavailable");
    assert_unsettled(&world, &["keys_unavailable"]).await;
    world.sandbox.come_back().await.unwrap();
    eventually("the keys", async || (genuine.send().await != "503 unavailable").then_some(())).await;
    world.ends(ORDER, State::Completed, 1).await;
}

#[tokio::test]
async fn keys_that_move_raise_the_alarm() {
    let world = quiet().start().await;
    let callback = finished(&world, ORDER).await;
    assert_settles(&world, Post::of(&world.sandbox, &callback)).await;

    let elsewhere = Tap::start(world.sandbox.url()).await;
    let moved = format!("{}/.well-known/jwks.json", elsewhere.url);
    world.reconfigure(|seller| seller.jwks_url = Some(moved.parse().unwrap()));
    let restarted = world.fresh();
    let origin = receiver(&world, &restarted).await;
    assert_eq!(Post::of(&world.sandbox, &callback).at(&origin).send().await, "200");
    assert_eq!(counter(&restarted, "key_location_changes"), 1);
    let recorded =
        world.sql("select moved_from, location from @.seller_keys where moved_from is not null").await;
    assert_eq!(recorded, format!("{}|{moved}", world.sandbox.jwks_url()));
}
