//! The Kubernetes manifest's configuration and commands, run as its containers would run them.

use crate::support::process::{Deployment, Signal};

const MANIFEST: &str = include_str!("../../deploy/kubernetes.yaml");

#[tokio::test]
async fn each_container_of_the_manifest_starts_and_passes_its_probes() {
    let deployment = Deployment::blank();
    let config = MANIFEST.split_once("adcp-ledger.toml: |").unwrap().1.split_once("---").unwrap().0;
    let config = config.replace("[database]", &format!("[database]\nschema = {:?}", deployment.schema));
    let on_loopback = |config: String, port: &&str| config.replace(&format!("0.0.0.0:{port}"), "127.0.0.1:0");
    deployment.write("adcp-ledger.toml", ["8420", "8421", "9420"].iter().fold(config, on_loopback));
    deployment.write("database-url", &deployment.database_url);
    deployment.write("ledger-key", deployment.keys[0].reveal());
    deployment.write("api-token", "a-token-for-the-agent");
    deployment.write("seller-token", "a-token-for-the-seller");

    let commands = MANIFEST.lines().filter_map(|line| line.trim().strip_prefix("args: [")?.strip_suffix(']'));
    let commands: Vec<Vec<_>> = commands.map(|args| args.split(", ").collect()).collect();
    deployment.run(&commands[0]).await.succeeds();
    assert_eq!(commands.len(), 4);
    for (args, probed) in commands[1..].iter().zip(["api", "receiver", "metrics"]) {
        let mut serve = deployment.spawn(args);
        serve.logged("\"ready\"").await;
        let logs = serve.logs();
        let mut lines = logs.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let listening = lines.find(|line| line["role"] == probed).unwrap();
        for path in ["healthz", "readyz"] {
            let url = format!("http://{}/{path}", listening["address"].as_str().unwrap());
            let answer = adcp_ledger_protocol::net::http_client().get(url).send().await.unwrap();
            assert_eq!(answer.status(), 200, "{args:?} {path}");
        }
        assert!(serve.stop(Signal::SIGTERM).await.success());
    }
}
