//! Only the seller speaks for the seller. Each test ends with a genuine callback that settles, which
//! shows that the refused one failed for the reason given and no other.

mod authorization;
mod credentials;
mod https;
mod keys;

use std::time::Duration;

use adcp_ledger_core::{
    Callbacks, Caller, Ledger, Role, Seller, Source, State, Tenants,
    protocol::{
        net::http_client,
        signing::{Profile, SigningKey},
        webhook::hmac_headers,
    },
};
use adcp_ledger_sandbox::{self as sandbox, Callback, Outcome};
use axum::http::{HeaderMap, header};
use jiff::Timestamp;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::support::{SELLER, Setup, TENANT, World, eventually, world::principals};

const ORDER: &str = "manual-1";

/// A callback as it goes on the wire.
#[derive(Clone)]
struct Post {
    url: String,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Post {
    /// Authenticated as registered, by `seller`.
    fn of(seller: &sandbox::Seller, callback: &Callback) -> Self {
        let body = callback.body.to_string().into_bytes();
        Self { url: callback.url.clone(), headers: seller.headers(callback, &body).unwrap(), body }
    }

    /// The same bytes, sent to another receiver.
    fn at(&self, origin: &str) -> Self {
        let path = url::Url::parse(&self.url).unwrap().path().to_owned();
        Self { url: format!("{origin}{path}"), ..self.clone() }
    }

    /// The status and the error code, such as `401 webhook_signature_invalid`.
    async fn send(&self) -> String {
        let request = http_client().post(&self.url).headers(self.headers.clone()).body(self.body.clone());
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body: Value = response.json().await.unwrap_or_default();
        let code = body["error"].as_str().unwrap_or_default();
        match status {
            401 => assert_eq!(headers[header::WWW_AUTHENTICATE], format!("Signature error=\"{code}\"")),
            429 | 503 => assert!(headers.contains_key(header::RETRY_AFTER)),
            _ => {}
        }
        format!("{status} {code}").trim().into()
    }
}

/// With no worker, nothing but a callback can settle.
fn quiet() -> Setup {
    Setup::default().without_worker()
}

/// The callback of a task that the seller has completed without telling anyone.
async fn finished(world: &World, order: &str) -> Callback {
    assert!(world.buy(order).await.is(State::Submitted));
    world.sandbox.finish_silently(order, Outcome::Completed).unwrap();
    world.sandbox.callback(order).unwrap()
}

async fn assert_unsettled(world: &World, refusals: &[&str]) {
    let operation = world.get(ORDER).await;
    assert!(operation.is(State::Submitted), "{}", world.story(ORDER).await);
    assert!(world.events(ORDER, "").await.is_empty());
    let mut shown: Vec<_> = operation.refused_callbacks.iter().map(|it| it.reason.as_str()).collect();
    shown.sort_unstable();
    assert_eq!(shown, refusals);
}

async fn assert_settles(world: &World, genuine: Post) {
    assert_eq!(genuine.send().await, "200");
    assert_eq!(world.ends(ORDER, State::Completed, 1).await.source, Some(Source::Callback));
}

/// Starts a receiver on a handle that the test keeps, and returns its origin.
async fn receiver(world: &World, ledger: &Ledger) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let router = adcp_ledger_receiver::router(ledger.clone());
    tokio::spawn(adcp_ledger_receiver::serve(listener, router, world.shutdown.clone()));
    origin
}

async fn another_seller(id: &str) -> (sandbox::Seller, Seller) {
    let sandbox = sandbox::Seller::start(Default::default()).await.unwrap();
    let seller = Seller::new(id, sandbox.mcp_url().parse().unwrap()).with_token(sandbox.token());
    (sandbox, seller)
}

#[tokio::test]
async fn another_sellers_key_is_refused_even_under_our_sellers_key_id() {
    let world = quiet().start().await;
    let (other, entry) = another_seller("other").await;
    let sellers = vec![(Tenants::All, world.seller.clone()), (Tenants::All, entry)];
    world.directory.replace(principals(), sellers).unwrap();
    let mut theirs = world.order("async-2");
    theirs.seller = "other".into();
    world.send("async-2", theirs).await;
    world.reaches("async-2", State::Completed).await;

    let callback = finished(&world, ORDER).await;
    let mut forged = Post::of(&other, &callback);
    assert_eq!(forged.send().await, "401 webhook_signature_key_unknown");
    let namesake = SigningKey::from_pem(&SigningKey::generate_pem(), Some(&world.sandbox.key_id())).unwrap();
    forged.headers = namesake.sign(Profile::Webhook, &forged.url, &forged.body).unwrap();
    assert_eq!(forged.send().await, "401 webhook_signature_invalid");
    let mut as_itself = callback.clone();
    as_itself.url = callback.url.replace(&format!("/{SELLER}/"), "/other/");
    assert_eq!(Post::of(&other, &as_itself).send().await, "404 not_found");

    assert_unsettled(&world, &["webhook_signature_invalid", "webhook_signature_key_unknown"]).await;
    assert_settles(&world, Post::of(&world.sandbox, &callback)).await;
}

#[tokio::test]
async fn one_tenants_callback_cannot_settle_on_another_tenants_route() {
    let world = quiet().start().await;
    let rival = Caller::new("rival", "globex", Role::Buyer);
    world.ledger.stage(&rival, ORDER, world.order("manual-2")).await.unwrap();
    world.ledger.dispatch(&rival, ORDER, None).await.unwrap();
    world.sandbox.finish_silently("manual-2", Outcome::Completed).unwrap();
    let (mut theirs, ours) = (world.sandbox.callback("manual-2").unwrap(), finished(&world, ORDER).await);

    // The other tenant's own seller of the same id has no say here.
    let (namesake, entry) = another_seller(SELLER).await;
    let sellers = vec![(Tenants::one(TENANT), world.seller.clone()), (Tenants::one("globex"), entry)];
    world.directory.replace(principals(), sellers).unwrap();
    assert_eq!(Post::of(&namesake, &ours).send().await, "401 webhook_signature_key_unknown");

    let diverted = Post { url: ours.url.clone(), ..Post::of(&world.sandbox, &theirs) };
    assert_eq!(diverted.send().await, "401 webhook_signature_invalid");
    theirs.url = ours.url.clone();
    assert_eq!(Post::of(&world.sandbox, &theirs).send().await, "409 conflict");

    assert_unsettled(&world, &["webhook_signature_invalid", "webhook_signature_key_unknown"]).await;
    assert!(!world.ledger.get(&rival, ORDER).await.unwrap().settled);
    assert_settles(&world, Post::of(&world.sandbox, &ours)).await;
}

#[tokio::test]
async fn a_tampered_body_is_refused_and_does_not_use_up_the_nonce() {
    for (mode, code) in [
        (Callbacks::Rfc9421, "webhook_signature_digest_mismatch"),
        (Callbacks::Hmac, "webhook_signature_invalid"),
    ] {
        let world = quiet().seller(move |seller| seller.callbacks = mode).start().await;
        let mut callback = finished(&world, ORDER).await;
        let genuine = Post::of(&world.sandbox, &callback);
        callback.body["result"]["media_buy_id"] = "another-buy".into();
        let tampered = Post { body: callback.body.to_string().into(), ..genuine.clone() };
        assert_eq!(tampered.send().await, format!("401 {code}"));
        assert_unsettled(&world, &[code]).await;
        assert_settles(&world, genuine).await;
    }
}

/// What a second replica says to a callback that the first has taken.
async fn replay_at_a_second_replica() -> String {
    let world = quiet().start().await;
    world.buy(ORDER).await;
    let progress = Post::of(&world.sandbox, &world.sandbox.callback(ORDER).unwrap());
    assert_eq!(progress.send().await, "200");
    let history = world.story(ORDER).await;
    let replica = world.start_replica().await;
    let answer = progress.at(&replica).send().await;
    assert_eq!(world.story(ORDER).await, history);
    assert_unsettled(&world, &["webhook_signature_replayed"]).await;

    world.sandbox.finish_silently(ORDER, Outcome::Completed).unwrap();
    let last = Post::of(&world.sandbox, &world.sandbox.callback(ORDER).unwrap());
    let second = last.at(&replica);
    let mut raced = <[String; 2]>::from(tokio::join!(last.send(), second.send()));
    raced.sort();
    assert_eq!(raced, ["200", "401 webhook_signature_replayed"]);
    world.ends(ORDER, State::Completed, 1).await;
    answer
}

#[tokio::test]
async fn a_replay_is_refused_at_a_second_replica() {
    assert_eq!(replay_at_a_second_replica().await, "401 webhook_signature_replayed");
}

/// What a second replica says once the first has filled a key's cap.
async fn one_nonce_past_the_cap() -> String {
    let world = quiet().options(|options| options.callbacks.nonces_per_key = 3).start().await;
    world.buy(ORDER).await;
    let fresh = || Post::of(&world.sandbox, &world.sandbox.callback(ORDER).unwrap());
    for _ in 0..3 {
        assert_eq!(fresh().send().await, "200");
    }
    world.sandbox.finish_silently(ORDER, Outcome::Completed).unwrap();
    let replica = world.start_replica().await;
    let answer = fresh().at(&replica).send().await;
    assert_eq!(fresh().send().await, answer);
    // The cap comes before the cryptography.
    assert_eq!(Post { body: b"{}".into(), ..fresh() }.send().await, answer);
    assert_unsettled(&world, &["webhook_signature_rate_abuse"]).await;
    world.sandbox.rotate_key();
    assert_settles(&world, fresh()).await;
    answer
}

#[tokio::test]
async fn the_cap_on_a_keys_nonces_holds_across_replicas() {
    assert_eq!(one_nonce_past_the_cap().await, "401 webhook_signature_rate_abuse");
}

/// The vectors are signed for a past minute and another URL, so their conditions are set up afresh.
#[tokio::test]
#[ignore = "needs ADCP_TEST_VECTORS"]
async fn the_two_vectors_that_need_storage_get_their_codes_from_the_receiver() {
    let folder = std::env::var("ADCP_TEST_VECTORS").unwrap() + "/webhook-signing/negative";
    let vector = |number: &str| -> Value {
        let mut files = std::fs::read_dir(&folder).unwrap().map(Result::unwrap);
        let file = files.find(|file| file.file_name().to_string_lossy().starts_with(number)).unwrap();
        serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap()
    };
    for (number, answer) in
        [("016", replay_at_a_second_replica().await), ("018", one_nonce_past_the_cap().await)]
    {
        let expected = vector(number)["expected_outcome"]["error_code"].as_str().unwrap().to_owned();
        assert_eq!(answer, format!("401 {expected}"));
    }
}

#[tokio::test]
async fn the_cap_on_delivery_keys_holds_across_replicas_and_lifts_as_they_expire() {
    let setup = quiet().options(|options| options.callbacks.delivery_keys_per_seller = 2);
    let world = setup.start().await;
    world.buy(ORDER).await;
    let fresh = || Post::of(&world.sandbox, &world.sandbox.callback(ORDER).unwrap());
    for _ in 0..2 {
        assert_eq!(fresh().send().await, "200");
    }
    world.sandbox.finish_silently(ORDER, Outcome::Completed).unwrap();
    let replica = world.start_replica().await;
    assert_eq!(fresh().at(&replica).send().await, "429 too_many_deliveries");
    assert_unsettled(&world, &["delivery_keys_full"]).await;
    world.sql("update @.replay_key_tallies set expires_at = now()").await;
    eventually("room", async || (fresh().at(&replica).send().await == "200").then_some(())).await;
    world.ends(ORDER, State::Completed, 1).await;
}

#[tokio::test]
async fn a_callback_in_another_mode_is_refused_even_once_the_configuration_names_that_mode() {
    let modes = [Callbacks::Rfc9421, Callbacks::Hmac, Callbacks::Bearer];
    for staged in modes {
        let world = quiet().seller(move |seller| seller.callbacks = staged).start().await;
        let genuine = Post::of(&world.sandbox, &finished(&world, ORDER).await);
        let request: Value = serde_json::from_str(&world.sandbox.order(ORDER).unwrap().bodies[0]).unwrap();
        let secret = request["push_notification_config"]["authentication"]["credentials"].as_str();
        assert_eq!(secret.is_none(), staged == Callbacks::Rfc9421);
        let secret = secret.unwrap_or("a-guess-that-is-at-least-32-bytes-long");
        let bare = HeaderMap::from_iter([(header::CONTENT_TYPE, "application/json".parse().unwrap())]);

        for offered in modes.into_iter().filter(|mode| *mode != staged) {
            let mut headers = bare.clone();
            match offered {
                Callbacks::Hmac => headers = hmac_headers(secret, &genuine.body, Timestamp::now()),
                Callbacks::Bearer => {
                    drop(headers.insert("authorization", format!("Bearer {secret}").parse().unwrap()))
                }
                _ => headers = world.sandbox.sign(&genuine.url, &genuine.body).unwrap(),
            }
            let switched = Post { headers, ..genuine.clone() };
            for configured in [staged, offered] {
                world.reconfigure(|seller| seller.callbacks = configured);
                assert_eq!(switched.send().await, "401 webhook_mode_mismatch", "{staged:?} as {offered:?}");
            }
        }
        let unsigned = Post { headers: bare, ..genuine.clone() };
        assert_eq!(unsigned.send().await, "401 webhook_signature_header_malformed");
        assert_unsettled(&world, &["webhook_mode_mismatch", "webhook_signature_header_malformed"]).await;
        assert_settles(&world, genuine).await;
    }
}

#[tokio::test]
async fn one_operations_legacy_secret_is_no_good_for_another() {
    for mode in [Callbacks::Hmac, Callbacks::Bearer] {
        let world = quiet().seller(move |seller| seller.callbacks = mode).start().await;
        let (ours, mut other) = (finished(&world, ORDER).await, finished(&world, "manual-2").await);
        (other.url, other.body) = (ours.url.clone(), ours.body.clone());
        assert_eq!(Post::of(&world.sandbox, &other).send().await, "401 webhook_signature_invalid");
        assert_unsettled(&world, &["webhook_signature_invalid"]).await;
        assert_settles(&world, Post::of(&world.sandbox, &ours)).await;
    }
}

#[tokio::test]
async fn a_route_closes_once_its_operation_has_been_settled_for_the_horizon() {
    let world =
        quiet().options(|options| options.callbacks.horizon = Duration::from_millis(200)).start().await;
    let callback = finished(&world, ORDER).await;
    assert_settles(&world, Post::of(&world.sandbox, &callback)).await;
    let is_closed = async || Post::of(&world.sandbox, &callback).send().await == "404 not_found";
    eventually("the route to close", async || is_closed().await.then_some(())).await;
}
