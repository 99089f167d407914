//! When keys are fetched again.

use std::{sync::Arc, time::Duration};

use adcp_ledger_protocol::{keys::Timings, webhook::Refusal};
use jiff::Timestamp;
use tokio::{sync::oneshot, task::JoinSet};

use crate::{
    site::{JWKS, Page, Site, no_identity},
    support::{ed25519_key, judge},
};

/// Nothing runs out during a test, however slow the machine.
const LONG: Timings = {
    let hour = Duration::from_hours(1);
    Timings { keys: hour, failure: hour, cooldown: hour, revocation_poll: hour }
};

#[tokio::test]
async fn concurrent_callbacks_share_one_fetch() {
    let site = Site::start().await;
    site.publish(&[&ed25519_key("k1")]);
    let directory = Arc::new(site.directory(LONG));
    let callers: JoinSet<_> = std::iter::repeat_n(directory, 50)
        .map(|directory| async move { directory.keys_for("k1", no_identity).await })
        .collect();
    assert!(callers.join_all().await.iter().all(Result::is_ok));
    assert_eq!(site.hits(JWKS), 1);
}

#[tokio::test]
async fn a_rotation_is_picked_up_at_once_and_a_second_is_deferred_not_refused() {
    let site = Site::start().await;
    let directory = site.directory(LONG);
    let [first, second, third] = ["k1", "k2", "k3"].map(ed25519_key);
    site.publish(&[&first]);
    directory.keys_for("k1", no_identity).await.unwrap();

    site.publish(&[&second]);
    let keys = directory.keys_for("k2", no_identity).await.unwrap();
    assert_eq!(judge(&second, &keys, Timestamp::now()), Ok(()));
    assert_eq!(judge(&first, &keys, Timestamp::now()), Err(Refusal::KeyUnknown));

    site.publish(&[&third]);
    for _ in 0..3 {
        assert!(
            directory.keys_for("k3", no_identity).await.unwrap_err().to_string().contains("too recently")
        );
    }
    assert_eq!(site.hits(JWKS), 2);

    let directory = directory.with_timings(Timings { cooldown: Duration::ZERO, ..LONG });
    let keys = directory.keys_for("k3", no_identity).await.unwrap();
    assert_eq!(judge(&third, &keys, Timestamp::now()), Ok(()));
}

#[tokio::test]
async fn a_key_still_missing_after_a_later_fetch_is_refused_without_more_fetches() {
    let site = Site::start().await;
    site.publish(&[&ed25519_key("k1")]);
    let directory = site.directory(LONG);
    directory.refresh(no_identity).await.unwrap();
    let verdict = async |key_id| {
        let keys = directory.keys_for(key_id, no_identity).await.ok()?;
        judge(&ed25519_key(key_id), &keys, Timestamp::now()).err()
    };
    for _ in 0..3 {
        assert_eq!(verdict("stranger").await, Some(Refusal::KeyUnknown));
        assert_eq!(verdict("latecomer").await, None);
    }
    assert_eq!(site.hits(JWKS), 2);
    directory.refresh(no_identity).await.unwrap();
    assert_eq!(verdict("latecomer").await, Some(Refusal::KeyUnknown));
}

#[tokio::test]
async fn an_outage_keeps_known_keys_defers_unknown_ones_and_is_not_hammered() {
    let site = Site::start().await;
    site.publish(&[&ed25519_key("k1")]);
    let directory = site.directory(Timings { cooldown: Duration::ZERO, ..LONG });
    directory.refresh(no_identity).await.unwrap();

    site.put(JWKS, Page::Status(503));
    for _ in 0..3 {
        assert!(directory.keys_for("k2", no_identity).await.unwrap_err().to_string().contains("HTTP 503"));
        assert!(directory.keys_for("k1", no_identity).await.is_ok());
    }
    assert_eq!(site.hits(JWKS), 2);
}

#[tokio::test]
async fn expired_keys_are_not_used_while_the_seller_is_down() {
    let site = Site::start().await;
    let directory = site.directory(Timings { keys: Duration::ZERO, failure: Duration::ZERO, ..LONG });
    for up in [true, false, true] {
        if up {
            site.publish(&[&ed25519_key("k1")])
        } else {
            site.put(JWKS, Page::Status(503))
        }
        assert_eq!(directory.keys_for("k1", no_identity).await.is_ok(), up);
    }
}

#[tokio::test]
async fn a_hung_fetch_delays_no_known_key_and_abandoning_it_earns_no_new_fetch() {
    let site = Site::start().await;
    site.publish(&[&ed25519_key("k1")]);
    let directory = site.directory(Timings { cooldown: Duration::ZERO, ..LONG });
    directory.refresh(no_identity).await.unwrap();

    let (started, has_started) = oneshot::channel();
    let hang = || async {
        started.send(()).unwrap();
        std::future::pending().await
    };
    tokio::select! {
        _ = directory.keys_for("k2", hang) => unreachable!(),
        known = async { has_started.await.unwrap(); directory.keys_for("k1", no_identity).await } => {
            assert!(known.is_ok());
        }
    }
    assert!(directory.keys_for("k2", no_identity).await.is_err());
    assert_eq!(site.hits(JWKS), 1);
}
