//! The example programs, run as their comments say.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use adcp_ledger_sandbox::{Seller, SellerOptions};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::support::{
    SELLER, new_schema, postgres,
    process::{Deployment, Process, reserve_port},
};

/// The Rust examples, on a database of their own.
struct Examples {
    seller: Seller,
    env: Vec<(&'static str, String)>,
}

impl Examples {
    async fn start(protocol: &str) -> Self {
        let (seller, database) = (Seller::start(SellerOptions::default()).await.unwrap(), new_schema());
        postgres().sql(&format!("create database {database}")).await.unwrap();
        let env = vec![
            (
                "DATABASE_URL",
                format!(
                    "host=127.0.0.1 port={} user=postgres password={} dbname={database}",
                    postgres().port(),
                    postgres().password()
                ),
            ),
            ("ADCP_LEDGER_KEY", adcp_ledger_core::LedgerKey::generate().reveal()),
            ("SELLER_URL", if protocol == "a2a" { seller.url() } else { seller.mcp_url() }),
            ("SELLER_PROTOCOL", protocol.into()),
            ("SELLER_TOKEN", seller.token()),
        ];
        Self { seller, env }
    }

    fn command(&self, name: &str) -> Command {
        let program = Path::new(env!("CARGO_BIN_EXE_adcp-ledger")).with_file_name("examples").join(name);
        assert!(program.exists(), "`cargo test` builds the examples only when no --test is given");
        let mut command = Command::new(program);
        command.envs(self.env.clone()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command
    }
}

async fn stdout(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn the_three_rust_programs_take_a_buy_all_the_way() {
    let (mut examples, (address, _reserved)) = (Examples::start("mcp").await, reserve_port());
    examples.env.extend([("LISTEN", address.to_string()), ("PUBLIC_URL", format!("http://{address}"))]);
    let (callback, worker) =
        (Process::spawn(examples.command("callback")), Process::spawn(examples.command("worker")));
    callback.logged("listening").await;
    stdout(examples.command("caller").arg("async-1")).await;
    worker.logged("adcp.operation.settled acme/buy-async-1").await;
    assert_eq!(stdout(examples.command("caller").arg("async-1")).await, "buy-async-1 is completed\n");
    assert_eq!(examples.seller.total_purchases(), 1);
}

#[tokio::test]
async fn the_approval_example_resumes_a_pause() {
    let examples = Examples::start("a2a").await;
    assert_eq!(stdout(examples.command("caller").arg("pause-1")).await, "buy-pause-1 is input-required\n");
    let mut approval =
        examples.command("approval").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    approval.stdin.as_mut().unwrap().write_all(b"finance\n").await.unwrap();
    crate::support::until("the purchase", || examples.seller.purchases("pause-1") == 1).await;
    assert_eq!(examples.seller.order("pause-1").unwrap().resumes[0]["ext"]["approved_by"], "finance");
}

/// Runs an agent that is told only the gateway's URL and a token.
async fn buys_once(program: PathBuf, source: &str) {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, "").await;
    let server = deployment.serve("api,receiver,worker").await;
    let api = server.api().await;
    let mut command = Command::new(program);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source)).arg("async-1");
    command.envs([("SELLER_URL", format!("{}/mcp/{SELLER}", api.url)), ("SELLER_TOKEN", api.token)]);
    let printed = stdout(&mut command).await;
    assert_eq!(printed, format!("Bought {}\n", seller.order("async-1").unwrap().media_buy_ids[0]));
    assert_eq!(seller.total_purchases(), 1);
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_PYTHON"]
async fn the_python_example_discovers_with_the_sdk_and_buys_once() {
    buys_once(std::env::var("ADCP_TEST_PYTHON").unwrap().into(), "examples/python/buy.py").await;
}

#[tokio::test]
#[ignore = "needs `npm ci` in examples/typescript"]
async fn the_typescript_example_buys_once() {
    let tsx = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/typescript/node_modules/.bin/tsx");
    buys_once(tsx, "examples/typescript/buy.ts").await;
}
