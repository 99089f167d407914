//! Throwaway certificates, made by `openssl`.

use std::{net::SocketAddr, process::Command, sync::Arc};

use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

/// The CAs `ca` and `stranger`; `server` (for `localhost`) and `client` (for `postgres`), issued by `ca`;
/// and a self-signed server, `own`. Each has a `.crt` and a `.key`.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn generate() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let issued = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
        let named = "-addext subjectAltName=DNS:localhost";
        for (name, subject, extra) in [
            ("ca", "ca", ""),
            ("stranger", "stranger", ""),
            ("server", "localhost", &format!("{issued} {named}")),
            ("client", "postgres", issued),
            ("own", "localhost", named),
        ] {
            let arguments = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={subject} \
                 -keyout {name}.key -out {name}.crt {extra}"
            );
            let mut openssl = Command::new("openssl");
            let output = openssl.args(arguments.split_whitespace()).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        Self(folder)
    }

    /// Ends TLS in front of a server, and returns the port.
    pub async fn front(&self, target: SocketAddr) -> u16 {
        let chain = vec![CertificateDer::from_pem_file(self.path("server.crt")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.path("server.key")).unwrap();
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let handshake = acceptor.accept(stream);
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(
                        &mut handshake.await?,
                        &mut TcpStream::connect(target).await?,
                    )
                    .await
                });
            }
        });
        port
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    pub fn text(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }
}
