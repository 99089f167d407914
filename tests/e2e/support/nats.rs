//! A real NATS server with JetStream.

use std::process::Stdio;

use async_nats::{
    Client, ConnectOptions,
    jetstream::{self, stream::Stream},
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::eventually;

const PASSWORD: &str = "p@ss/word";

pub struct Nats {
    pub address: String,
    pub client: Client,
    _server: (Child, TempDir),
}

impl Nats {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("nats-server");
        command.args([
            "--jetstream",
            "--addr",
            "127.0.0.1",
            "--port",
            "-1",
            "--user",
            "ledger",
            "--pass",
            PASSWORD,
        ]);
        command.arg("--store_dir").arg(folder.path()).arg("--ports_file_dir").arg(folder.path());
        let server =
            command.stderr(Stdio::null()).kill_on_drop(true).spawn().expect("nats-server is on the PATH");
        let ports = folder.path().join(format!("nats-server_{}.ports", server.id().unwrap()));
        let address = eventually("the server's port", async || {
            let ports: Value = serde_json::from_slice(&std::fs::read(&ports).ok()?).ok()?;
            Some(ports["nats"][0].as_str()?.replace("nats://", ""))
        })
        .await;
        let options = ConnectOptions::with_user_and_password("ledger".into(), PASSWORD.into());
        Self { client: options.connect(&address).await.unwrap(), address, _server: (server, folder) }
    }

    pub async fn stream(&self, subject: &str) -> Stream {
        let config = jetstream::stream::Config {
            name: "EVENTS".into(),
            subjects: vec![subject.into()],
            ..Default::default()
        };
        jetstream::new(self.client.clone()).create_stream(config).await.unwrap()
    }
}

/// The URL of a server at this address, with its password.
pub fn url(address: impl std::fmt::Display) -> String {
    format!("nats://ledger:p%40ss%2Fword@{address}")
}
