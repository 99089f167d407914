//! A seller over real HTTPS. The CAs are read once per process, so this runs the binary.

use super::*;
use crate::support::{
    certificates::Certificates,
    process::{Deployment, seller_entry},
};

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux takes its CAs from SSL_CERT_FILE")]
async fn a_seller_is_written_to_only_under_a_trusted_certificate_for_its_name() {
    let (seller, certificates) = (another_seller(SELLER).await.0, Certificates::generate());
    let port = certificates.front(seller.address()).await;
    for (host, ca, order, purchases, says) in [
        ("localhost", "stranger.crt", "sync-1", 0, "UnknownIssuer"),
        ("127.0.0.1", "ca.crt", "sync-2", 0, "not valid for name"),
        ("localhost", "ca.crt", "sync-3", 1, "completed"),
    ] {
        let url = format!("https://{host}:{port}/mcp");
        let mut deployment = Deployment::new(&seller_entry(SELLER, &url, "mcp", &seller.token())).await;
        deployment.env.push(("SSL_CERT_FILE".into(), certificates.path(ca)));
        deployment.submit(order, &["--wait", "0"]).await;
        deployment.run(&["show", order, "--history"]).await.says(says);
        assert_eq!(seller.purchases(order), purchases);
    }
}
