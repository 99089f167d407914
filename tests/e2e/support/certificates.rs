//! Throwaway certificates, made by `openssl`.

use std::process::Command;

use tempfile::TempDir;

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

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    pub fn text(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }
}
