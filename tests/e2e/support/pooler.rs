//! How a ledger reaches a test's server: directly, or with `ADCP_TEST_PGBOUNCER=1` through a
//! PgBouncer in transaction mode.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use adcp_ledger_sandbox::Postgres;

/// Standard input closes however the test process ends, and that stops the pooler.
const KEEPER: &str = r#"
PATH=$PATH:/usr/sbin
pgbouncer "$1/pgbouncer.ini" 2>"$1/log" &
read -r _
kill $!
rm -rf "$1"
"#;

/// The way to one server.
pub struct Door {
    pub url: String,
    /// For a proxy to forward to.
    pub address: SocketAddr,
    keeper: Option<Child>,
}

impl Door {
    pub fn to(server: &Postgres) -> Self {
        if std::env::var_os("ADCP_TEST_PGBOUNCER").is_none_or(|value| value != "1") {
            return Self {
                url: server.url(),
                address: (Ipv4Addr::LOCALHOST, server.port()).into(),
                keeper: None,
            };
        }
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let folder = tempfile::tempdir().unwrap().keep();
        let user = if nix::unistd::geteuid().is_root() { "user = nobody" } else { "" };
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = md5\nauth_file = {}/users\npool_mode = transaction\n\
             max_client_conn = 900\nserver_login_retry = 1\nlog_connections = 0\nlog_disconnections = 0\n{user}\n",
            server.port(),
            address.port(),
            folder.display(),
        );
        fs::write(folder.join("pgbouncer.ini"), settings).unwrap();
        fs::write(folder.join("users"), format!("\"postgres\" \"{}\"\n", server.password())).unwrap();
        let mut keeper = Command::new("sh");
        keeper.args(["-c", KEEPER, "sh"]).arg(&folder).stdin(Stdio::piped()).stdout(Stdio::null());
        let keeper = Some(keeper.process_group(0).spawn().unwrap());
        let door = Self { url: server.url_via(&address.to_string()), address, keeper };
        let started = Instant::now();
        loop {
            let log = fs::read_to_string(folder.join("log")).unwrap_or_default();
            if log.contains("process up") {
                return door;
            }
            let has_failed = log.contains("FATAL") || log.contains("not found");
            assert!(!has_failed && started.elapsed() < super::PATIENCE, "PgBouncer did not start: {log}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        drop(self.keeper.as_mut().map(Child::wait));
    }
}
