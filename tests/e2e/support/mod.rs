//! What the tests share.

#![allow(dead_code, reason = "not every test file needs every helper")]

pub mod api;
pub mod certificates;
pub mod nats;
pub mod pooler;
pub mod process;
pub mod tap;
pub mod world;

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use adcp_ledger_core::protocol::{
    Failure, Reply,
    client::{Client, Write},
};
use adcp_ledger_core::tokio_postgres::{self, NoTls};
use adcp_ledger_sandbox::Postgres;
use pooler::Door;
pub use world::{SELLER, Setup, TENANT, World};

/// How long a test waits for something that must happen. It is generous because CI has two cores.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The server that every test shares, each in a schema of its own.
pub fn postgres() -> &'static Postgres {
    static POSTGRES: LazyLock<Postgres> = LazyLock::new(|| {
        Postgres::builder().tcp().setting("max_connections", "300").start_blocking().unwrap()
    });
    &POSTGRES
}

/// The way to the shared server for a ledger.
pub fn door() -> &'static Door {
    static DOOR: LazyLock<Door> = LazyLock::new(|| Door::to(postgres()));
    &DOOR
}

/// A connection of the test's own, as a host program would have.
pub async fn connect(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// A schema name that no other test has.
pub fn new_schema() -> String {
    format!("test_{:x}", rand::random::<u64>())
}

/// Asks until there is an answer.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(started.elapsed() < PATIENCE, "timed out waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Waits until a condition holds.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, async || holds().then_some(())).await;
}

/// Sends a frozen `buy_products` to the world's seller, as a host with its own transport would.
pub async fn write_directly(world: &World, arguments: &[u8], deadline: Instant) -> Result<Reply, Failure> {
    let write = Write {
        tool: "buy_products",
        arguments,
        deadline,
        push: None,
        continues: None,
        legacy_callback: false,
        traceparent: None,
    };
    Client::new(world.seller.endpoint.clone()).write(write).await
}

/// Runs `ADCP_TEST_PYTHON` in an empty folder, and returns its output if it succeeds.
pub async fn python(arguments: &[&str]) -> String {
    let program = std::env::var_os("ADCP_TEST_PYTHON").expect("ADCP_TEST_PYTHON is not set");
    let (mut command, folder) = (tokio::process::Command::new(program), tempfile::tempdir().unwrap());
    let output = command.args(arguments).current_dir(&folder).kill_on_drop(true).output().await.unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}
