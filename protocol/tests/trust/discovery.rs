//! Finding a seller's keys.

use adcp_ledger_protocol::keys::{KeyDirectory, Timings};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    site::{BRAND, JWKS, Page, REVOCATIONS, Site, declaring, no_identity},
    support::{ed25519_key, judge, jwks, p256_key},
};

async fn location(site: &Site, identity: Value) -> Result<String, String> {
    let keys = site.directory(Timings::default()).refresh(|| declaring(identity)).await;
    keys.map(|keys| keys.location().to_owned()).map_err(|error| error.to_string())
}

fn brand(site: &Site, jwks_uri: &str) -> Value {
    json!({"agents": [
        {"url": site.url("/another-agent"), "jwks_uri": site.url("/other-keys")},
        {"url": site.agent(), "jwks_uri": site.url(jwks_uri)},
    ]})
}

#[tokio::test]
async fn keys_are_found_through_the_declared_brand_json() {
    let (site, key) = (Site::start().await, p256_key("k1"));
    site.put_json("/brand", brand(&site, "/keys"));
    site.put("/keys", Page::Text(format!("\u{feff}{}\r\n", jwks(&[&key]))));
    let identity =
        json!({"brand_json_url": site.url("/brand"), "key_origins": {"webhook_signing": site.url("/")}});

    let keys = site.directory(Timings::default()).keys_for("k1", || declaring(identity)).await.unwrap();
    assert_eq!(keys.location(), site.url("/keys").as_str());
    assert_eq!(judge(&key, &keys, Timestamp::now()), Ok(()));
}

#[tokio::test]
async fn without_an_identity_the_agents_own_origin_is_asked() {
    let site = Site::start().await;
    site.publish(&[]);
    assert_eq!(location(&site, Value::Null).await, Ok(site.url(JWKS).into()));

    site.put_json(BRAND, json!({"authoritative_location": site.url("/brand")}));
    site.put_json("/brand", brand(&site, "/keys"));
    site.put_json("/keys", jwks(&[]));
    assert_eq!(location(&site, Value::Null).await, Ok(site.url("/keys").into()));
}

#[tokio::test]
async fn a_broken_link_is_named_and_never_falls_back_to_the_default_jwks() {
    let site = Site::start().await;
    site.publish(&[]);
    site.put_json("/pointer", json!({"authoritative_location": site.url("/brand")}));
    let page = |document: Value| Page::Text(document.to_string());
    let elsewhere = json!({"key_origins": {"webhook_signing": "https://keys.example"}});
    for (brand_json, identity, expected) in [
        (Page::Status(500), Value::Null, "brand.json: the server answered HTTP 500"),
        (Page::Text("<html>".into()), Value::Null, "brand.json: not JSON"),
        (Page::Text(" ".repeat(300_000)), Value::Null, "brand.json: the response is larger"),
        (Page::Redirect(site.url("/brand")), Value::Null, "brand.json: the server redirects"),
        (page(json!({"agents": []})), Value::Null, "brand.json: no entry in agents"),
        (page(json!({"authoritative_location": site.url("/gone")})), Value::Null, "/gone: not found"),
        (page(json!({"authoritative_location": site.url("/pointer")})), Value::Null, "only one pointer"),
        (page(brand(&site, "/keys")), Value::Null, "/keys: not found"),
        (page(brand(&site, JWKS)), elsewhere, "key_origins.webhook_signing"),
        (Page::Status(404), json!({"brand_json_url": site.url(BRAND)}), "brand.json: not found"),
        (Page::Status(404), json!({"brand_json_url": 7}), "brand_json_url is not a URL"),
    ] {
        site.put(BRAND, brand_json);
        let error = location(&site, identity).await.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let error =
        site.directory(Timings::default()).refresh(|| async { Err("refused".into()) }).await.unwrap_err();
    assert_eq!(error.to_string(), format!("capabilities at {}: refused", site.agent()));
    assert_eq!(site.hits(JWKS), 0);
}

#[tokio::test]
async fn another_origin_is_reached_only_if_the_operator_configured_it() {
    let (site, inner) = (Site::start().await, Site::start().await);
    inner.publish(&[&ed25519_key("k1")]);
    site.put_json(BRAND, brand(&site, inner.url(JWKS).as_str()));
    for identity in [Value::Null, json!({"brand_json_url": inner.url(BRAND)})] {
        assert!(location(&site, identity).await.unwrap_err().contains("must use HTTPS"));
    }
    assert_eq!(inner.hits(JWKS) + inner.hits(BRAND), 0);

    let mut configured = inner.url(JWKS);
    configured.set_password(Some("hunter2")).unwrap();
    let directory = KeyDirectory::new(site.agent(), Some(configured));
    let keys = directory.keys_for("k1", || async { panic!("nothing needs discovering") }).await.unwrap();
    assert_eq!(keys.location(), inner.url(JWKS).as_str());
    assert_eq!((inner.hits(REVOCATIONS), site.hits(REVOCATIONS)), (1, 0));

    inner.put(JWKS, Page::Status(500));
    assert!(!directory.refresh(no_identity).await.unwrap_err().to_string().contains("hunter2"));
}
