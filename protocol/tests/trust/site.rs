//! A seller's web server on loopback, whose documents a test changes as it goes.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use adcp_ledger_protocol::{
    Capabilities,
    keys::{KeyDirectory, Timings},
    signing::SigningKey,
};
use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
};
use http::{StatusCode, Uri};
use serde_json::Value;
use tokio::net::TcpListener;
use url::Url;

use crate::support::jwks;

pub const BRAND: &str = "/.well-known/brand.json";
pub const JWKS: &str = "/.well-known/jwks.json";
pub const REVOCATIONS: &str = "/.well-known/governance-revocations.json";

#[derive(Clone)]
pub enum Page {
    Text(String),
    /// Sent without a length.
    Chunked(String),
    Status(u16),
    Redirect(Url),
}

#[derive(Default)]
struct Content {
    pages: HashMap<String, Page>,
    requests: Vec<String>,
}

pub struct Site {
    origin: Url,
    content: Arc<Mutex<Content>>,
}

impl Site {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let content = Arc::<Mutex<Content>>::default();
        let served = content.clone();
        let router = Router::new().fallback(move |uri: Uri| {
            let mut content = served.lock().unwrap();
            content.requests.push(uri.path().into());
            std::future::ready(respond(content.pages.get(uri.path()).cloned()))
        });
        tokio::spawn(async { axum::serve(listener, router).await });
        Self { origin, content }
    }

    pub fn url(&self, path: &str) -> Url {
        self.origin.join(path).unwrap()
    }

    pub fn agent(&self) -> Url {
        self.url("/mcp")
    }

    pub fn put(&self, path: &str, page: Page) {
        self.content.lock().unwrap().pages.insert(path.into(), page);
    }

    pub fn put_json(&self, path: &str, document: Value) {
        self.put(path, Page::Text(document.to_string()));
    }

    pub fn publish(&self, keys: &[&SigningKey]) {
        self.put_json(JWKS, jwks(keys));
    }

    pub fn hits(&self, path: &str) -> usize {
        self.content.lock().unwrap().requests.iter().filter(|requested| *requested == path).count()
    }

    pub fn directory(&self, timings: Timings) -> KeyDirectory {
        KeyDirectory::new(self.agent(), None).with_timings(timings)
    }
}

/// The capabilities of a seller that declares no identity.
pub async fn no_identity() -> Result<Arc<Capabilities>, String> {
    declaring(Value::Null).await
}

/// The capabilities of a seller that declares this identity.
pub async fn declaring(identity: Value) -> Result<Arc<Capabilities>, String> {
    Ok(Capabilities::parse(&serde_json::json!({"identity": identity})).into())
}

fn respond(page: Option<Page>) -> Response {
    match page.unwrap_or(Page::Status(404)) {
        Page::Text(text) => text.into_response(),
        Page::Chunked(text) => Body::from_stream(Body::from(text).into_data_stream()).into_response(),
        Page::Status(status) => (StatusCode::from_u16(status).unwrap(), "private words").into_response(),
        Page::Redirect(target) => axum::response::Redirect::temporary(target.as_str()).into_response(),
    }
}
