//! The kinds of value that settings have. No error repeats a value, which may be a misplaced secret.

use std::{fmt, net::SocketAddr, time::Duration};

use adcp_ledger_core::Tenants;
use adcp_ledger_protocol::Secret;
use serde::{
    Deserialize, Deserializer,
    de::{self, value},
};
use url::{Host, Url};

pub const SECOND: u64 = 1000;
pub const HOUR: u64 = 3600 * SECOND;
pub const DAY: u64 = 24 * HOUR;

const UNITS: [(&str, u64); 5] = [("d", DAY), ("h", HOUR), ("m", 60 * SECOND), ("s", SECOND), ("ms", 1)];

/// Reads a duration such as `100ms`, `1.5s` or `1h30m`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let (mut rest, mut millis) = (text.trim(), 0.0);
    loop {
        let (number, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let tail = tail.trim_start();
        let (unit, tail) = tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
        millis += number.parse::<f64>().ok()? * UNITS.iter().find(|(name, _)| *name == unit)?.1 as f64;
        rest = tail.trim_start();
        if rest.is_empty() {
            return Some(Duration::from_millis(millis.round() as u64));
        }
    }
}

/// Writes a duration in the largest unit that keeps it whole.
pub fn format_duration(duration: Duration) -> String {
    let millis = duration.as_millis() as u64;
    match UNITS.iter().find(|(_, size)| millis >= *size && millis.is_multiple_of(*size)) {
        Some((unit, size)) => format!("{}{unit}", millis / size),
        None => "0s".into(),
    }
}

/// A duration from `MIN` to `MAX` milliseconds.
#[derive(Clone, Copy)]
pub struct Period<const MIN: u64, const MAX: u64>(pub Duration);

impl<'de, const MIN: u64, const MAX: u64> Deserialize<'de> for Period<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (min, max) = (Duration::from_millis(MIN), Duration::from_millis(MAX));
        match String::deserialize(deserializer).ok().as_deref().and_then(parse_duration) {
            Some(duration) if (min..=max).contains(&duration) => Ok(Self(duration)),
            Some(_) => refuse(format!("must be from {} to {}", format_duration(min), format_duration(max))),
            None => refuse(r#"expected a duration in quotes, such as "100ms", "30s", "15m", "1h" or "7d""#),
        }
    }
}

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy)]
pub struct Count<const MAX: u32>(pub u32);

impl<'de, const MAX: u32> Deserialize<'de> for Count<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer) {
            Ok(count) if (1..=MAX).contains(&count) => Ok(Self(count)),
            _ => refuse(format!("expected a whole number from 1 to {MAX}")),
        }
    }
}

/// An address to listen on.
#[derive(Clone, Copy)]
pub struct Listen(pub SocketAddr);

impl<'de> Deserialize<'de> for Listen {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer).unwrap_or_default();
        match text.replacen("localhost:", "127.0.0.1:", 1).parse() {
            Ok(address) => Ok(Self(address)),
            Err(_) => refuse(r#"expected an IP address and a port, such as "127.0.0.1:8420""#),
        }
    }
}

/// One tenant, a list of them, or `"*"`.
pub struct TenantList(pub Tenants);

impl<'de> Deserialize<'de> for TenantList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let names = List::<String>::deserialize(deserializer).map(|list| list.0).unwrap_or_default();
        match names.as_slice() {
            [only] if only == "*" => Ok(Self(Tenants::All)),
            [_, ..] if names.iter().all(|name| name != "*") => Ok(Self(Tenants::Named(names))),
            _ => refuse(r#"expected a tenant, a list of tenants, or "*""#),
        }
    }
}

/// One value, or a list that is not empty.
pub struct List<T>(pub Vec<T>);

/// One secret, or several for rotation.
pub type Secrets = List<Secret>;

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(std::marker::PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = Vec<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(r#"a string, { env = "NAME" }, { file = "PATH" }, or a list of them"#)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(value::StrDeserializer::new(text))?])
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
                Ok(vec![T::deserialize(value::MapAccessDeserializer::new(map))?])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                let items = Vec::deserialize(value::SeqAccessDeserializer::new(items))?;
                if items.is_empty() { refuse("the list is empty") } else { Ok(items) }
            }
        }

        deserializer.deserialize_any(Visitor(Default::default())).map(Self)
    }
}

/// Reads a URL that the operator supplied. Plain `http` is for loopback, unless it is allowed.
pub fn http_url(text: &str, allow_http: bool) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("expected a URL that starts with https:// or http://")?;
    if url.scheme() == "https" || is_loopback(&url) || allow_http {
        return Ok(url);
    }
    Err("plain http is only for loopback: use https, or set `allow_http = true` on a network that you trust")
}

/// Whether a URL names this machine.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}

fn refuse<T, E: de::Error>(why: impl fmt::Display) -> Result<T, E> {
    Err(E::custom(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_may_have_several() {
        for (text, millis) in
            [("100ms", 100), ("1.5s", 1500), ("1h 30m", 5_400_000), ("7d", 7 * DAY), ("0s", 0)]
        {
            let duration = Duration::from_millis(millis);
            assert_eq!(parse_duration(text), Some(duration), "{text}");
            assert_eq!(parse_duration(&format_duration(duration)), Some(duration));
        }
        for text in ["", "30", "s", "-1s", "1w", "1s2", "1..2s", "1M", "１s"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }

    #[test]
    fn plain_http_is_for_loopback_unless_allowed() {
        for url in ["http://127.0.0.1:1", "http://localhost/x", "http://[::1]:1", "https://sales.example"] {
            assert!(http_url(url, false).is_ok(), "{url}");
        }
        for url in
            ["http://sales.example", "http://localhost.sales.example", "http://127.0.0.1@sales.example"]
        {
            assert!(http_url(url, false).is_err() && http_url(url, true).is_ok(), "{url}");
        }
        assert!(http_url("ftp://sales.example", true).is_err());
    }
}
