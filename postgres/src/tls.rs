//! TLS to PostgreSQL, with libpq's meaning for each `sslmode`.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_postgres_rustls::MakeRustlsConnect;

/// An `sslmode` other than `disable`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The TLS options of a connection string, as written.
#[derive(Default)]
pub(crate) struct TlsOptions {
    mode: Option<String>,
    roots: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl TlsOptions {
    /// Takes the option if it is one of these.
    pub(crate) fn set(&mut self, key: &str, value: &str) -> bool {
        let option = match key {
            "sslmode" => &mut self.mode,
            "sslrootcert" => &mut self.roots,
            "sslcert" => &mut self.certificate,
            "sslkey" => &mut self.key,
            _ => return false,
        };
        *option = Some(value.into());
        true
    }

    /// Fills in libpq's variables and defaults, and reads the files. There is nothing for `disable`.
    pub(crate) fn resolve(self) -> Result<Option<Tls>, String> {
        let or_env =
            |value: Option<String>, name| value.or(std::env::var(name).ok()).filter(|it| !it.is_empty());
        let roots = or_env(self.roots, "PGSSLROOTCERT");
        let wants_system = roots.as_deref() == Some("system");
        let mode = match or_env(self.mode, "PGSSLMODE").as_deref() {
            Some("disable") => return Ok(None),
            Some("verify-full") => Mode::VerifyFull,
            None if wants_system => Mode::VerifyFull,
            // Anyone can get a public CA's certificate for some name.
            Some(_) if wants_system => return Err("sslrootcert=system needs sslmode=verify-full".into()),
            Some("allow") => Mode::Allow,
            Some("prefer") | None => Mode::Prefer,
            Some("require") => Mode::Require,
            Some("verify-ca") => Mode::VerifyCa,
            Some(_) => {
                return Err(
                    "sslmode must be disable, allow, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        let in_home =
            || Some(std::env::home_dir()?.join(".postgresql/root.crt")).filter(|file| file.exists());
        let trust = match (roots.map(PathBuf::from).or_else(in_home).filter(|_| !wants_system), mode) {
            (Some(file), _) => Trust::File(file),
            (None, Mode::VerifyFull) => {
                let verifier = rustls_platform_verifier::Verifier::new(aws_lc_rs::default_provider().into());
                Trust::System(Arc::new(verifier.map_err(|error| format!("the system's CAs: {error}"))?))
            }
            (None, Mode::VerifyCa) => return Err("sslmode=verify-ca needs a file in sslrootcert".into()),
            (None, _) => Trust::Anyone,
        };
        let identity = match (or_env(self.certificate, "PGSSLCERT"), or_env(self.key, "PGSSLKEY")) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => return Err("sslcert and sslkey must be given together".into()),
        };
        let settings = Settings { mode, trust, identity };
        Ok(Some(Tls { last: Mutex::new(settings.load()?), settings }))
    }
}

enum Trust {
    Anyone,
    File(PathBuf),
    System(Arc<dyn ServerCertVerifier>),
}

struct Settings {
    mode: Mode,
    trust: Trust,
    /// The files of our certificate and its key.
    identity: Option<(PathBuf, PathBuf)>,
}

/// How to secure connections to one server.
pub(crate) struct Tls {
    settings: Settings,
    last: Mutex<MakeRustlsConnect>,
}

impl Tls {
    pub(crate) fn mode(&self) -> Mode {
        self.settings.mode
    }

    /// Reads the files again, so that a renewed certificate needs no restart.
    pub(crate) fn client(&self) -> MakeRustlsConnect {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        match self.settings.load() {
            Ok(client) => *last = client,
            Err(error) => tracing::warn!(error, "keeping the database certificates that were read before"),
        }
        last.clone()
    }

    /// A client that trusts nobody and reads nothing, for a connection that makes no handshake.
    pub(crate) fn unused() -> MakeRustlsConnect {
        MakeRustlsConnect::new(builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth())
    }
}

fn builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
    ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the default provider has the default versions")
}

impl Settings {
    fn load(&self) -> Result<MakeRustlsConnect, String> {
        let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
        let own =
            |roots| Arc::new(Verifier { roots, checks_name: self.mode == Mode::VerifyFull, algorithms });
        let verifier: Arc<dyn ServerCertVerifier> = match &self.trust {
            Trust::System(verifier) => verifier.clone(),
            Trust::Anyone => own(None),
            Trust::File(file) => {
                let (certificates, mut store) = (certificates("sslrootcert", file)?, RootCertStore::empty());
                store.add_parsable_certificates(certificates.iter().cloned());
                own(Some((store, certificates)))
            }
        };
        let builder = builder().dangerous().with_custom_certificate_verifier(verifier);
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, file)) => {
                let key = PrivateKeyDer::from_pem_slice(&read("sslkey", file)?)
                    .map_err(|_| format!("sslkey {} holds no unencrypted PEM key", file.display()))?;
                builder
                    .with_client_auth_cert(certificates("sslcert", certificate)?, key)
                    .map_err(|error| format!("sslcert and sslkey: {error}"))?
            }
        };
        // `sslnegotiation=direct` requires it.
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok(MakeRustlsConnect::new(config))
    }
}

fn read(option: &str, file: &Path) -> Result<Vec<u8>, String> {
    let bytes = std::fs::read(file).map_err(|error| format!("{option} {}: {error}", file.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn certificates(option: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(option, file)?).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| format!("{option} {} holds no PEM certificate", file.display()))
}

/// Checks as much of the server's certificate as the mode asks. The handshake's signature is always
/// checked, which is what channel binding rests on.
#[derive(Debug)]
struct Verifier {
    roots: Option<(RootCertStore, Vec<CertificateDer<'static>>)>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some((store, roots)) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(certificate)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            store,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // A self-signed server is its own CA, which webpki objects to once it has checked the dates.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if roots.contains(certificate) => {}
            outcome => outcome?,
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
