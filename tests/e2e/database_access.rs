//! PostgreSQL as production has it: over TLS, and under a role that cannot alter the schema.

use std::time::Duration;

use adcp_ledger_core::{Chore, Ledger, LedgerKey, Options, Source, State};
use adcp_ledger_postgres::{Connector, Postgres};
use serde_json::json;

use crate::support::{Setup, certificates::Certificates, eventually};

/// A server of its own, whose certificate and access rules a test can change.
struct Server {
    postgres: Postgres,
    certificates: Certificates,
}

impl Server {
    async fn start() -> Self {
        let postgres = Postgres::builder().tcp().start().await.unwrap();
        Self { postgres, certificates: Certificates::generate() }
    }

    /// Presents the certificate `name`, and admits over TCP only by `rule`.
    async fn configure(&self, name: &str, rule: &str) {
        let text = |file: &str| self.certificates.text(file);
        for (file, text) in [
            ("server.crt", text(&format!("{name}.crt"))),
            ("server.key", text(&format!("{name}.key"))),
            ("ca.crt", text("ca.crt")),
            ("pg_hba.conf", format!("local all all trust\n{rule}")),
        ] {
            // The server writes them itself, since it insists on owning its key.
            let copy = format!(
                "copy (select string_to_table('{text}', e'\\n')) to program 'umask 077; cat > {file}'"
            );
            self.postgres.sql(&copy).await.unwrap();
        }
        for setting in ["ssl = on", "ssl_ca_file = 'ca.crt'"] {
            self.postgres.sql(&format!("alter system set {setting}")).await.unwrap();
        }
        self.postgres.restart().await.unwrap();
    }

    /// `$` in the query stands for the certificates' folder.
    fn url(&self, host: &str, query: &str) -> String {
        let url = self.postgres.url_via(&format!("{host}:{}", self.postgres.port()));
        format!("{url}?{}", query.replace('$', &self.certificates.path("")))
    }

    /// `tls` or `plain` as the server sees it, or else the error.
    async fn connect(&self, url: &str) -> String {
        let outcome = match Connector::new(url) {
            Err(error) => error.to_string(),
            Ok(connector) => match connector.connect().await {
                Err(_) => ledger(url).ready().await.unwrap_err().to_string(),
                Ok((client, connection)) => {
                    tokio::spawn(connection);
                    let row =
                        client.query_one("select ssl from pg_stat_ssl where pid = pg_backend_pid()", &[]);
                    if row.await.unwrap().get(0) { "=tls".into() } else { "=plain".into() }
                }
            },
        };
        assert!(!outcome.contains(self.postgres.password()));
        outcome
    }

    async fn expect(&self, cases: &[(&str, &str, &str)]) {
        for (host, query, expected) in cases {
            let outcome = self.connect(&self.url(host, query)).await;
            assert!(outcome.contains(expected), "{host}?{query}: {outcome}");
        }
    }
}

fn ledger(url: &str) -> Ledger {
    let nobody = adcp_ledger_core::Directory::new(Vec::new(), Vec::new()).unwrap();
    Ledger::new(Options::new(url, LedgerKey::generate()), std::sync::Arc::new(nobody)).unwrap()
}

const NAME: &str = "localhost";
/// The same server under a name that its certificate lacks.
const OTHER_NAME: &str = "127.0.0.1";

#[tokio::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let server = Server::start().await;
    server
        .expect(&[
            (NAME, "", "=plain"),
            (NAME, "sslmode=require", "server does not support TLS"),
            (NAME, "sslmode=verify-full&sslrootcert=$ca.crt", "server does not support TLS"),
            (NAME, "channel_binding=require", "channel binding"),
        ])
        .await;

    server.configure("server", "host all all all scram-sha-256").await;
    server
        .expect(&[
            (NAME, "", "=tls"),
            (NAME, "sslmode=disable", "=plain"),
            (NAME, "sslmode=allow", "=plain"),
            (NAME, "sslmode=prefer&sslrootcert=$stranger.crt", "=plain"),
            (OTHER_NAME, "sslmode=require&channel_binding=require&pgbouncer=true", "=tls"),
            (NAME, "sslmode=require&sslrootcert=$stranger.crt", "UnknownIssuer"),
            (OTHER_NAME, "sslmode=verify-ca&sslrootcert=$ca.crt", "=tls"),
            (NAME, "sslmode=verify-ca&sslrootcert=$stranger.crt", "UnknownIssuer"),
            (NAME, "sslmode=verify-full&sslrootcert=$ca.crt", "=tls"),
            (NAME, "sslmode=verify-full&sslrootcert=$stranger.crt", "UnknownIssuer"),
            (OTHER_NAME, "sslmode=verify-full&sslrootcert=$ca.crt", "not valid for name"),
            (NAME, "sslrootcert=system", "UnknownIssuer"),
            (NAME, "sslmode=verify-full&sslrootcert=$ca.key", "holds no PEM certificate"),
        ])
        .await;
    let (port, password, ca) =
        (server.postgres.port(), server.postgres.password(), server.certificates.path("ca.crt"));
    let words = format!(
        "host={NAME} hostaddr={OTHER_NAME} port={port} user=postgres password='{password}' \
         sslmode=verify-full sslrootcert='{ca}'"
    );
    assert_eq!(server.connect(&words).await, "=tls");

    server.configure("server", "hostnossl all all all scram-sha-256").await;
    server.expect(&[(NAME, "sslmode=prefer", "=plain"), (NAME, "sslmode=require", "pg_hba.conf")]).await;

    server.configure("own", "hostssl all all all scram-sha-256").await;
    server
        .expect(&[
            (NAME, "sslmode=allow", "=tls"),
            (NAME, "sslmode=disable", "pg_hba.conf"),
            (NAME, "sslmode=verify-full&sslrootcert=$own.crt", "=tls"),
            (OTHER_NAME, "sslmode=verify-full&sslrootcert=$own.crt", "not valid for name"),
            (NAME, "sslmode=verify-full&sslrootcert=$ca.crt", "invalid peer certificate"),
        ])
        .await;

    server.configure("server", "hostssl all all all cert").await;
    server
        .expect(&[
            (NAME, "sslmode=require&sslcert=$client.crt&sslkey=$client.key", "=tls"),
            (NAME, "sslmode=require", "requires a valid client certificate"),
            (NAME, "sslmode=require&sslcert=$client.crt&sslkey=$server.key", "sslcert and sslkey"),
        ])
        .await;
}

#[tokio::test]
async fn the_ledger_runs_over_tls_with_only_the_documented_grants() {
    let server = Server::start().await;
    server.configure("server", "hostssl all all all trust").await;
    let page = include_str!("../../docs/security.md");
    let grants = page.split("```sql").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    server.postgres.sql(grants).await.unwrap();
    let url = |role| {
        server.url(NAME, &format!("user={role}&dbname=postgres&sslmode=verify-full&sslrootcert=$ca.crt"))
    };

    let refusal = ledger(&url("ledger_app")).migrate().await.unwrap_err().to_string();
    assert!(refusal.contains("permission denied"), "{refusal}");
    assert!(ledger(&url("ledger_owner")).migrate().await.unwrap() > 0);
    let later_migration = "set role ledger_owner; create table adcp_ledger.later (n serial)";
    server.postgres.sql(later_migration).await.unwrap();
    let as_app = async |sql: &str| server.postgres.sql(&format!("set role ledger_app; {sql}")).await;
    as_app("insert into adcp_ledger.later default values").await.unwrap();
    for forbidden in [
        "create table adcp_ledger.mine ()",
        "alter table adcp_ledger.settlements add column mine text",
        "drop table adcp_ledger.history",
        "truncate adcp_ledger.history",
        "drop function adcp_ledger.write",
    ] {
        let refusal = as_app(forbidden).await.unwrap_err().to_string();
        assert!(refusal.contains("permission denied") || refusal.contains("must be owner"), "{refusal}");
    }
    let log = || std::fs::read_to_string(server.postgres.log_file()).unwrap();
    let logged_before = log().len();

    let app = url("ledger_app");
    let setup = Setup::default().a2a().options(|options| {
        (options.database_url, options.schema) = (app, "adcp_ledger".into());
    });
    let world = setup.start().await;
    for order in
        ["async-1", "silent-1", "lost_reply-1", "garble-1", "rate_limit-1", "bad_signature-1", "pause-1"]
    {
        world.buy(order).await;
    }
    world.reaches("pause-1", State::InputRequired).await;
    let token = world.ledger.pause(&world.buyer, "pause-1", None).await.unwrap().token;
    world.ledger.resume(&world.buyer, "pause-1", &token, json!({})).await.unwrap();
    for order in ["async-1", "silent-1", "lost_reply-1", "rate_limit-1", "bad_signature-1", "pause-1"] {
        world.ends(order, State::Completed, 1).await;
    }
    assert_eq!(world.ends("garble-1", State::Completed, 1).await.source, Some(Source::Readback));
    world.ledger.admin().restored().await.unwrap();
    let mut rotated = world.options.clone();
    rotated.keys.insert(0, LedgerKey::generate());
    assert!(Ledger::new(rotated, world.directory.clone()).unwrap().admin().reseal().await.unwrap() > 0);
    for chore in Chore::ROUTINE.into_iter().chain([Chore::Operations(Duration::ZERO)]) {
        world.ledger.admin().prune(chore).await.unwrap();
    }
    let listening =
        "select from pg_stat_activity join pg_stat_ssl using (pid) where ssl and query like 'listen%'";
    let count = async || server.postgres.sql(&format!("select count(*) from ({listening}) l")).await.unwrap();
    eventually("a listener over TLS", async || (count().await != "0").then_some(())).await;
    let log = log();
    assert!(!log[logged_before..].contains("permission denied"), "{}", &log[logged_before..]);
}
