//! The seller, driven by the protocol crate's own client.

mod behaviours;
mod books;
mod callbacks;
mod changes;
mod wire;

use std::time::{Duration, Instant};

use adcp_ledger_protocol::{
    Failure, Release, Reply, Secret,
    client::{Client, Continuation, Credential, Endpoint, NativePush, Transport, Write},
};
use adcp_ledger_sandbox::{Seller, SellerOptions, Sink, samples};
use serde_json::{Value, json};

const SECRET: &str = "a-secret-of-at-least-thirty-two-characters";

/// A seller, a client of it, and a place for its callbacks.
struct Market {
    seller: Seller,
    client: Client,
    inbox: Sink,
}

fn quick() -> SellerOptions {
    SellerOptions { delay_ms: 5, callback_retry_ms: 5, native_push: true, ..SellerOptions::default() }
}

impl Market {
    async fn mcp() -> Self {
        Self::open(Transport::Mcp, quick()).await
    }

    async fn open(transport: Transport, options: SellerOptions) -> Self {
        let (auth_header, release) = (options.auth_header, *options.releases.iter().max().unwrap());
        let seller = Seller::start(options).await.unwrap();
        let url = if transport == Transport::Mcp { seller.mcp_url() } else { seller.url() };
        let client = Client::new(Endpoint {
            transport,
            credential: Credential::Token(Secret::from(seller.token())),
            auth_header,
            release,
            ..Endpoint::new(url.parse().unwrap())
        });
        Self { seller, client, inbox: Sink::start().await.unwrap() }
    }

    /// `request` with a new key and a callback route.
    fn staged(&self, mut request: Value) -> Value {
        let key = uuid::Uuid::new_v4().to_string();
        request["push_notification_config"] = json!({"url": self.inbox.url(), "operation_id": "op-1"});
        request["idempotency_key"] = key.into();
        request
    }

    async fn send(&self, tool: &str, request: &Value, resumes: Option<&Reply>) -> Result<Reply, Failure> {
        let task = resumes.and_then(|reply| reply.native.as_ref());
        let write = Write {
            tool,
            arguments: &serde_json::to_vec(request).unwrap(),
            deadline: Instant::now() + Duration::from_secs(60),
            push: Some(NativePush { url: &self.inbox.url(), secret: SECRET }),
            continues: task.map(|task| Continuation {
                task_id: task.id.as_deref().unwrap(),
                context_id: task.context_id.as_deref().unwrap(),
            }),
            legacy_callback: false,
            traceparent: None,
        };
        self.client.write(write).await
    }

    /// The response, or the code of the error.
    async fn write(&self, tool: &str, request: &Value) -> Result<Value, String> {
        let reply = self.send(tool, request, None).await.unwrap();
        reply
            .errors
            .first()
            .map_or_else(|| Ok(reply.payload.clone().unwrap()), |error| Err(error.code().into()))
    }

    async fn buy(&self, order: &str) -> Value {
        self.write("buy_products", &self.staged(samples::buy(order))).await.unwrap()
    }

    async fn read(&self, tool: &str, query: Value) -> Value {
        self.client.read(tool, query).await.unwrap().payload.unwrap()
    }

    async fn poll(&self, submitted: &Value) -> Value {
        self.client.poll(submitted["task_id"].as_str().unwrap(), None).await.unwrap().payload.unwrap()
    }
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), waiting).await.expect("the condition came true");
}

fn assert_valid(release: Release, tool: &str, result: &Value) {
    assert_eq!(release.tool(tool).unwrap().check_response(result), Ok(()), "{tool}: {result}");
}
