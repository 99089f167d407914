//! The TypeScript SDK's compliance storyboards against its own example seller, directly and through the gateway.
//!
//! `ADCP_TEST_STORYBOARDS=3.2.0-beta.5` runs that release's, which take some minutes.

use std::{collections::BTreeMap, path::Path};

use tokio::process::Command;

use super::Agent;
use crate::support::{
    SELLER,
    process::{Deployment, TOKEN, reserve_port, seller_entry},
};

const SELLERS_TOKEN: &str = "the-storyboard-sellers-token";

/// Steps that pass only directly. docs/gateway.md says why.
const EXCEPTIONS: [&str; 1] =
    ["media_buy_seller/measurement_terms_rejected/accept_terms: Propose seller-compatible measurement_terms"];

/// Each step's verdict and its reason, with a new seller on `port`.
async fn run(port: u16, [url, token, version]: [&str; 3]) -> BTreeMap<String, String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/typescript");
    let mut command = Command::new(folder.join("node_modules/.bin/tsx"));
    command.current_dir(folder).args(["tests/storyboards.ts", url, token, version]).kill_on_drop(true);
    command.envs([
        ("PORT", &*port.to_string()),
        ("ADCP_AUTH_TOKEN", SELLERS_TOKEN),
        ("NODE_ENV", "development"),
    ]);
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8_lossy(&output.stdout);
    let steps = printed.lines().filter_map(|line| line.strip_prefix("step\t")?.split_once('\t'));
    steps.map(|(step, verdict)| (step.into(), verdict.into())).collect()
}

#[tokio::test]
#[ignore = "needs `npm ci` in examples/typescript"]
async fn what_passes_directly_passes_through_the_gateway() {
    let version = std::env::var("ADCP_TEST_STORYBOARDS").unwrap_or("3.0.25".into());
    let pin = version
        .split_once('-')
        .map_or(version[..3].into(), |(_, label)| format!("{}-{label}", &version[..3]));
    let [(alone, _first), (behind, _second)] = [reserve_port(), reserve_port()];
    let entry = seller_entry(SELLER, &format!("http://{behind}/mcp"), "mcp", SELLERS_TOKEN);
    // This seller refuses a callback URL on loopback.
    let more = format!(
        "adcp_version = {pin:?}\ncallbacks = \"none\"\npass_through = [\"comply_test_controller\"]\npoll_interval = \"200ms\""
    );
    let deployment = Deployment::new(&(entry + &more)).await;
    let server = deployment.serve("api,receiver,worker").await;
    let (direct_url, gateway) = (format!("http://{alone}/mcp"), Agent::new(&server.url("api").await, TOKEN));
    let (direct, through) = tokio::join!(
        run(alone.port(), [&direct_url, SELLERS_TOKEN, &version]),
        run(behind.port(), [&gateway.url, TOKEN, &version]),
    );

    let passes = |steps: &BTreeMap<String, String>, step: &str| {
        steps.get(step).is_some_and(|it| it.starts_with("passed"))
    };
    let (kept, lost): (Vec<_>, Vec<_>) =
        direct.keys().filter(|step| passes(&direct, step)).partition(|step| passes(&through, step));
    println!(
        "{} steps pass directly, and {} of them through the gateway",
        kept.len() + lost.len(),
        kept.len()
    );
    let unexplained = lost.into_iter().filter(|step| !EXCEPTIONS.contains(&step.as_str()));
    let unexplained: Vec<_> = unexplained.map(|step| (step, through.get(step))).collect();
    assert!(unexplained.is_empty() && kept.len() > 20, "{unexplained:#?}");
}
