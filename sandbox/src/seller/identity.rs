//! Who may call the seller, and how it proves who it is.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use adcp_ledger_protocol::{
    client::AuthHeader,
    signing::{Profile, SigningKey},
};
use aws_lc_rs::{constant_time::verify_slices_are_equal, signature::Ed25519KeyPair};
use axum::{
    Form, Json,
    extract::State,
    http::{HeaderMap, StatusCode, header::WWW_AUTHENTICATE},
    response::{IntoResponse, Response},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    SellerError, Shared,
    rpc::{header, origin},
};
use crate::lock;

pub(super) struct Identity {
    pub(super) token: String,
    /// OAuth tokens, and when each expires.
    pub(super) issued: HashMap<String, Instant>,
    /// The published keys. The last one signs.
    pub(super) keys: Vec<Arc<Key>>,
    pub(super) revoked: Vec<String>,
}

pub(super) struct Key {
    pub(super) signer: SigningKey,
    /// The same key, for the revocation list, which is a JWS and not an HTTP message.
    pair: Ed25519KeyPair,
}

impl Identity {
    pub(super) fn new(token: &str) -> Self {
        let mut identity =
            Self { token: token.into(), issued: HashMap::new(), keys: Vec::new(), revoked: Vec::new() };
        identity.rotate();
        identity
    }

    pub(super) fn rotate(&mut self) -> String {
        let pem = SigningKey::generate_pem();
        let body: String = pem.lines().filter(|line| !line.starts_with("-----")).collect();
        let pair = STANDARD.decode(body).ok().and_then(|der| Ed25519KeyPair::from_pkcs8(&der).ok());
        let (signer, pair) = SigningKey::from_pem(&pem, None).ok().zip(pair).expect("a new key is valid");
        self.keys.push(Arc::new(Key { signer, pair }));
        self.current().signer.key_id().into()
    }

    pub(super) fn current(&self) -> Arc<Key> {
        self.keys[self.keys.len() - 1].clone()
    }

    pub(super) fn jwks(&self) -> Value {
        json!({"keys": self.keys.iter().map(|key| key.signer.public_jwk()).collect::<Value>()})
    }
}

impl Shared {
    pub(super) fn authenticates(&self, headers: &HeaderMap) -> bool {
        let presented = match self.options.auth_header {
            AuthHeader::Authorization => bearer(headers),
            AuthHeader::XAdcpAuth => header(headers, "x-adcp-auth"),
        };
        presented.is_some_and(|token| match self.options.oauth {
            Some(_) => lock(&self.identity).issued.get(token).is_some_and(|expiry| *expiry > Instant::now()),
            None => self.is_token(token),
        })
    }

    pub(super) fn is_token(&self, presented: &str) -> bool {
        verify_slices_are_equal(presented.as_bytes(), lock(&self.identity).token.as_bytes()).is_ok()
    }

    pub(super) fn sign(&self, url: &str, body: &[u8]) -> Result<HeaderMap, SellerError> {
        let key = lock(&self.identity).current();
        key.signer.sign(Profile::Webhook, url, body).map_err(|cause| SellerError::Invalid(cause.to_string()))
    }

    /// The key stays in the JWKS, so that only the revocation list tells against it.
    pub(super) fn revoke_key(&self, key_id: &str) {
        lock(&self.identity).revoked.push(key_id.into());
    }
}

pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    header(headers, "authorization")?.strip_prefix("Bearer ")
}

pub(super) fn unauthorized() -> Response {
    let challenge = [(WWW_AUTHENTICATE, r#"Bearer error="invalid_token""#)];
    (StatusCode::UNAUTHORIZED, challenge, Json(json!({"error": "invalid_token"}))).into_response()
}

pub(super) async fn jwks(State(seller): State<Arc<Shared>>) -> Json<Value> {
    seller.book().totals.key_fetches += 1;
    Json(if seller.options.is_prebid() { json!({"keys": []}) } else { lock(&seller.identity).jwks() })
}

pub(super) async fn brand(headers: HeaderMap) -> Json<Value> {
    let origin = origin(&headers);
    let agent = |(id, path)| {
        let jwks = format!("{origin}/.well-known/jwks.json");
        json!({"type": "sales", "id": id, "url": format!("{origin}{path}"), "jwks_uri": jwks})
    };
    Json(json!({"agents": ([("mcp", "/mcp"), ("a2a", "/")].map(agent))}))
}

/// A compact JWS, signed by the newest key that is not on it.
pub(super) async fn revocations(State(seller): State<Arc<Shared>>, headers: HeaderMap) -> Response {
    let identity = lock(&seller.identity);
    let good = identity.keys.iter().rfind(|key| !identity.revoked.iter().any(|id| id == key.signer.key_id()));
    let key = good.cloned().unwrap_or_else(|| identity.current());
    let now = Timestamp::now();
    let protected = json!({"alg": "EdDSA", "typ": "adcp-gov-revocation+jws", "kid": key.signer.key_id()});
    let list = json!({
        "version": 1,
        "issuer": origin(&headers),
        "updated": now,
        "next_update": now + SignedDuration::from_mins(1),
        "revoked_kids": identity.revoked,
        "revoked_jtis": [],
    });
    let signed = [protected, list].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = URL_SAFE_NO_PAD.encode(key.pair.sign(signed.as_bytes()));
    ([("content-type", "application/jose")], format!("{signed}.{signature}")).into_response()
}

/// The client-credentials grant, with the secret in Basic authentication or in the form.
pub(super) async fn token(
    State(seller): State<Arc<Shared>>,
    headers: HeaderMap,
    Form(form): Form<HashMap<String, String>>,
) -> Response {
    let Some(client) = &seller.options.oauth else { return StatusCode::NOT_FOUND.into_response() };
    let in_form = || Some((form.get("client_id")?.clone(), form.get("client_secret")?.clone()));
    if basic(&headers).or_else(in_form) != Some((client.client_id.clone(), client.client_secret.clone())) {
        return (StatusCode::UNAUTHORIZED, Json(json!({"error": "invalid_client"}))).into_response();
    }
    if form.get("grant_type").is_none_or(|grant| grant != "client_credentials") {
        return (StatusCode::BAD_REQUEST, Json(json!({"error": "unsupported_grant_type"}))).into_response();
    }
    let (token, lifetime) = (uuid::Uuid::new_v4().simple().to_string(), client.expires_in);
    lock(&seller.identity)
        .issued
        .insert(token.clone(), Instant::now() + Duration::from_secs(lifetime.into()));
    seller.book().totals.tokens_issued += 1;
    Json(json!({"access_token": token, "token_type": "Bearer", "expires_in": lifetime})).into_response()
}

/// OAuth form-encodes the id and the secret before it joins them.
fn basic(headers: &HeaderMap) -> Option<(String, String)> {
    let pair = STANDARD.decode(header(headers, "authorization")?.strip_prefix("Basic ")?).ok()?;
    let form = String::from_utf8(pair).ok()?.replacen(':', "=", 1);
    url::form_urlencoded::parse(form.as_bytes()).into_owned().next()
}
