//! From a connection string, as libpq and managed services write it, to connections.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use rand::seq::SliceRandom;
use tokio::task::JoinHandle;
use tokio_postgres::{
    Client, Config, Socket,
    config::{Host, LoadBalanceHosts, SslMode, TargetSessionAttrs},
    error::SqlState,
    tls::MakeTlsConnect,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::form_urlencoded;

use crate::tls::{Mode, Tls, TlsOptions};

/// Options that providers add for other drivers and poolers. Ignoring them weakens nothing.
const IGNORED: [&str; 14] = [
    "client_encoding",
    "connection_limit",
    "fallback_application_name",
    "pgbouncer",
    "pool_max_conns",
    "pool_mode",
    "pool_timeout",
    "prepareThreshold",
    "schema",
    "sslcompression",
    "sslsni",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
];

type Connection = tokio_postgres::Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>;
type Pairs = Vec<(String, String)>;

/// Why a connection string cannot be used. It never repeats the password.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the database URL cannot be used: {0}")]
pub struct UrlError(String);

/// Opens PostgreSQL connections, with TLS as the connection string asks.
#[derive(Clone)]
pub struct Connector(Arc<(Vec<Config>, Option<Tls>)>);

impl Connector {
    /// Reads a URL or a `key=value` string, and the certificates that it names. No error repeats the password.
    pub fn new(text: &str) -> Result<Self, UrlError> {
        let (mut config, options) = parse(text).map_err(UrlError)?;
        // With several hosts, only the primary will do.
        if config.get_hosts().len() > 1 {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(3));
        }
        if config.get_application_name().is_none() {
            config.application_name("adcp-ledger");
        }
        // A handshake needs a name for the server.
        if config.get_hosts().is_empty() {
            for address in config.get_hostaddrs().to_vec() {
                config.host(address.to_string());
            }
        }
        if config.get_hosts().is_empty() {
            return Err(UrlError("it names no host".into()));
        }
        let over_tcp = config.get_hosts().iter().any(|host| matches!(host, Host::Tcp(_)))
            || !config.get_hostaddrs().is_empty();
        let tls = if over_tcp { options.resolve().map_err(UrlError)? } else { None };
        Ok(Self(Arc::new((by_host(config), tls))))
    }

    /// Opens one connection. The caller must poll its second half.
    pub async fn connect(&self) -> Result<(Client, Connection), tokio_postgres::Error> {
        let mut hosts: Vec<_> = self.0.0.iter().collect();
        if hosts[0].get_load_balance_hosts() == LoadBalanceHosts::Random {
            hosts.shuffle(&mut rand::rng());
        }
        let last = hosts.pop().expect("there is a host");
        for host in hosts {
            // The driver's own timeout ends with the TCP handshake, which a frozen server or its proxy completes.
            let patience = host.get_connect_timeout().copied().unwrap_or(Duration::MAX);
            if let Ok(Ok(connected)) = tokio::time::timeout(patience, self.connect_to(host)).await {
                return Ok(connected);
            }
        }
        self.connect_to(last).await
    }

    async fn connect_to(&self, config: &Config) -> Result<(Client, Connection), tokio_postgres::Error> {
        let tls = &self.0.1;
        let attempt = async |mode| {
            let client = tls.as_ref().map_or_else(Tls::unused, Tls::client);
            config.clone().ssl_mode(mode).connect(client).await
        };
        match tls.as_ref().map(Tls::mode) {
            None => attempt(SslMode::Disable).await,
            Some(Mode::Allow) => match attempt(SslMode::Disable).await {
                Err(error) if may_suit_otherwise(&error) => attempt(SslMode::Prefer).await,
                outcome => outcome,
            },
            Some(Mode::Prefer) => match attempt(SslMode::Prefer).await {
                Err(error) if may_suit_otherwise(&error) => attempt(SslMode::Disable).await.or(Err(error)),
                outcome => outcome,
            },
            Some(Mode::Require | Mode::VerifyCa | Mode::VerifyFull) => attempt(SslMode::Require).await,
        }
    }
}

impl deadpool_postgres::Connect for Connector {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(async {
            let (client, connection) = self.connect().await?;
            // A broken connection is reported by the query that meets it.
            let task = tokio::spawn(async { drop(connection.await) });
            // Without this a statement that we have given up on runs to its end, and retries pile up
            // behind it. A cancel request would not do: it also cuts short a commit's wait for the standby.
            drop(client.batch_execute("set client_connection_check_interval = '2s'").await);
            Ok((client, task))
        })
    }
}

/// The same settings for each host alone. Lists of unequal length are left whole, for the driver to refuse.
fn by_host(all: Config) -> Vec<Config> {
    let (hosts, ports, addresses) = (all.get_hosts(), all.get_ports(), all.get_hostaddrs());
    let lists_match =
        [0, 1, hosts.len()].contains(&ports.len()) && [0, hosts.len()].contains(&addresses.len());
    if hosts.len() == 1 || !lists_match {
        return vec![all];
    }
    let alone = |(index, host): (usize, &Host)| {
        let mut one = Config::new();
        match host {
            Host::Tcp(name) => one.host(name),
            Host::Unix(path) => one.host_path(path),
        };
        addresses.get(index).map(|address| one.hostaddr(*address));
        ports.get(index).or(ports.first()).map(|port| one.port(*port));
        all.get_user().map(|user| one.user(user));
        all.get_password().map(|password| one.password(password));
        all.get_dbname().map(|name| one.dbname(name));
        all.get_options().map(|options| one.options(options));
        all.get_application_name().map(|name| one.application_name(name));
        all.get_connect_timeout().map(|time| one.connect_timeout(*time));
        all.get_tcp_user_timeout().map(|time| one.tcp_user_timeout(*time));
        all.get_keepalives_interval().map(|time| one.keepalives_interval(time));
        all.get_keepalives_retries().map(|count| one.keepalives_retries(count));
        one.keepalives(all.get_keepalives())
            .keepalives_idle(all.get_keepalives_idle())
            .ssl_negotiation(all.get_ssl_negotiation())
            .channel_binding(all.get_channel_binding())
            .target_session_attrs(all.get_target_session_attrs())
            .load_balance_hosts(all.get_load_balance_hosts());
        one
    };
    hosts.iter().enumerate().map(alone).collect()
}

/// Whether the handshake failed, or the server or its pooler refused this kind of connection.
fn may_suit_otherwise(error: &tokio_postgres::Error) -> bool {
    match error.code() {
        Some(code) => {
            [SqlState::INVALID_AUTHORIZATION_SPECIFICATION, SqlState::PROTOCOL_VIOLATION].contains(code)
        }
        None => error.to_string().contains("TLS"),
    }
}

/// Takes out the options that tokio-postgres does not know, and lets it read the rest.
fn parse(text: &str) -> Result<(Config, TlsOptions), String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let (base, pairs) = match text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://")) {
        Some(rest) => split_url(rest),
        None => {
            let pairs = split_words(text).ok_or("it is neither a postgres:// URL nor key=value pairs")?;
            ("postgres://".into(), pairs)
        }
    };
    let (mut url, mut tls, mut after_password) = (base + "?", TlsOptions::default(), false);
    for (key, value) in pairs {
        let (key, value) = match (key.as_str(), value.as_str()) {
            ("ssl", "true" | "1") => ("sslmode", "require"),
            ("sslaccept", "strict") => ("sslmode", "verify-full"),
            ("target_session_attrs", "primary") => ("target_session_attrs", "read-write"),
            ("keepalives_count", count) => ("keepalives_retries", count),
            ("gssencmode", "disable" | "prefer") | ("ssl_min_protocol_version", "TLSv1.2") => continue,
            (key, _) if IGNORED.contains(&key) => continue,
            pair => pair,
        };
        if !tls.set(key, value) {
            let values = if key == "host" { value.split(',').collect() } else { vec![value] };
            let pairs: String =
                values.iter().map(|value| format!("{}={}&", encode(key), encode(value))).collect();
            if let Err(error) = format!("postgres://?{pairs}").parse::<Config>() {
                // What follows a password may be the rest of it.
                let unnamed =
                    "the option after the password is not valid: quote or percent-encode the password";
                return Err(if after_password { unnamed.into() } else { cause(&error) });
            }
            url += &pairs;
        }
        after_password = key == "password";
    }
    Ok((url.parse().map_err(|error| cause(&error))?, tls))
}

/// It names an option, never a value.
fn cause(error: &tokio_postgres::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

fn encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// A URL up to its query, and the query's pairs. Passwords are often pasted in with `@`, `/` or `?` unescaped.
fn split_url(rest: &str) -> (String, Pairs) {
    let is_in_query = |at: &usize| rest[..*at].split_once('?').is_some_and(|(_, query)| query.contains('='));
    let host = rest.match_indices('@').map(|(at, _)| at).rfind(|at| !is_in_query(at));
    let (user, place) = rest.split_at(host.unwrap_or(0));
    let (place, query) = place.split_once('?').unwrap_or((place, ""));
    let pairs = form_urlencoded::parse(query.replace('+', "%2B").as_bytes()).into_owned().collect();
    (format!("postgres://{}{place}", user.replace('@', "%40")), pairs)
}

/// The pairs of `key=value key='quoted \' value'`.
fn split_words(mut text: &str) -> Option<Pairs> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=')?;
        let (key, rest) = (key.trim(), rest.trim_start());
        if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return None;
        }
        let quoted = rest.strip_prefix('\'');
        let (mut characters, mut value) = (quoted.unwrap_or(rest).chars(), String::new());
        loop {
            match (characters.next(), quoted.is_some()) {
                (Some('\\'), _) => value.push(characters.next()?),
                (Some('\''), true) | (None, false) => break,
                (Some(space), false) if space.is_whitespace() => break,
                (other, _) => value.push(other?),
            }
        }
        pairs.push((key.into(), value));
        text = characters.as_str().trim_start();
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strings_that_providers_hand_out_are_read() {
        for text in [
            "postgresql://me%40db:p%2B%20w@db.example:6543/app?sslmode=require&channel_binding=require&options=endpoint%3Dep-1",
            "\u{feff}postgres://me@db:p+%20w@db.example:6543/app?sslmode=require&supa=base-pooler.x&pgbouncer=true\r\n",
            "postgres://db.example:6543/app?user=me@db&password=p+%20w&ssl=true&",
            r"host=db.example port = 6543 dbname=app user=me@db password='p+ w' sslmode=require gssencmode=disable",
            r"host=db.example port=6543 dbname=app user=me@db password=p+\ w sslmode=require keepalives_count=3",
        ] {
            let (hosts, tls) = &*Connector::new(text).unwrap().0;
            let config = &hosts[0];
            assert_eq!(config.get_hosts(), [Host::Tcp("db.example".into())], "{text}");
            assert_eq!((config.get_ports(), config.get_dbname()), (&[6543][..], Some("app")), "{text}");
            assert_eq!((config.get_user(), config.get_password()), (Some("me@db"), Some(&b"p+ w"[..])));
            assert_eq!(tls.as_ref().map(Tls::mode), Some(Mode::Require), "{text}");
        }
        let (config, _) = parse("postgres://me:a@b/c?d@one,two/app").unwrap();
        assert_eq!((config.get_password(), config.get_hosts().len()), (Some(&b"a@b/c?d"[..]), 2));
        assert_eq!(parse("host=one,two port=1,2").unwrap().0.get_hosts().len(), 2);
    }

    #[test]
    fn each_of_several_hosts_keeps_every_setting() {
        let settings = "user=me password=secret dbname=app options=-cx=y application_name=buyer connect_timeout=7 \
                        tcp_user_timeout=8 keepalives=0 keepalives_idle=9 keepalives_interval=10 keepalives_retries=11 \
                        sslnegotiation=direct channel_binding=require target_session_attrs=read-write \
                        load_balance_hosts=random";
        let config = |hosts| parse(&format!("{hosts} {settings}")).unwrap().0;
        assert_eq!(
            by_host(config("host=one,two port=1,2 hostaddr=127.0.0.1,127.0.0.2")),
            ["host=one port=1 hostaddr=127.0.0.1", "host=two port=2 hostaddr=127.0.0.2"].map(config)
        );
    }

    #[test]
    fn a_unix_socket_and_disable_read_no_certificate() {
        for text in ["host=/run/postgresql sslmode=verify-full", "host=db.example sslmode=disable"] {
            assert!(Connector::new(&format!("{text} sslrootcert=/missing")).unwrap().0.1.is_none());
        }
    }

    #[test]
    fn an_error_names_the_cause_and_never_the_password() {
        for (text, cause) in [
            ("postgres://me:hunter2@db/app?sslmode=verify", "sslmode must be"),
            ("postgres://me:hunter2@db/app?sslmdoe=require", "unknown option `sslmdoe`"),
            ("postgres://me:hunter2@db/app?sslcrl=list.pem", "unknown option `sslcrl`"),
            ("postgres://me:hunter2/app", "`port`"),
            ("postgres://me:hunter2@db/app?sslrootcert=/missing.pem", "sslrootcert /missing.pem"),
            ("postgres://me:hunter2@db/app?sslrootcert=system&sslmode=require", "needs sslmode=verify-full"),
            ("postgres://me:hunter2@db/app?sslcert=me.pem", "sslcert and sslkey"),
            ("mysql://me:hunter2@db/app?ssl=true", "neither"),
            ("host=db password=a hunter2=b", "after the password"),
            ("host=db password='hunter2", "neither"),
            ("", "no host"),
        ] {
            let message = Connector::new(text).err().expect(text).to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
