//! A seller over real HTTPS. The CAs are read once per process, so this runs the binary.

use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use super::*;
use crate::support::{
    certificates::Certificates,
    process::{Deployment, seller_entry},
};

/// Ends TLS in front of a seller, and returns the port.
async fn secure(seller: &sandbox::Seller, certificates: &Certificates) -> u16 {
    let chain = vec![CertificateDer::from_pem_file(certificates.path("server.crt")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(certificates.path("server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let (acceptor, target) = (TlsAcceptor::from(Arc::new(config)), seller.address());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let handshake = acceptor.accept(stream);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(target).await?)
                    .await
            });
        }
    });
    port
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux takes its CAs from SSL_CERT_FILE")]
async fn a_seller_is_written_to_only_under_a_trusted_certificate_for_its_name() {
    let (seller, certificates) = (another_seller(SELLER).await.0, Certificates::generate());
    let port = secure(&seller, &certificates).await;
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
