//! The one spelling of a URL that signatures cover.
//!
//! The WHATWG parser is used for host names only: it would repair URLs that the protocol refuses, and
//! rewrite queries that the protocol keeps byte for byte.

use std::{fmt::Write, net::Ipv6Addr};

/// A URL as the `@target-uri` and `@authority` components spell it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CanonicalUrl {
    /// The whole URL.
    pub target_uri: String,
    /// The host, with the port unless it is the scheme's default.
    pub authority: String,
}

/// A URL that has no canonical form. The text never quotes the URL, which may hold a password.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the URL {0}")]
pub struct MalformedUrl(&'static str);

/// The canonical form of an `http` or `https` URL.
pub fn canonical_url(url: &str) -> Result<CanonicalUrl, MalformedUrl> {
    // A line break would let a URL write further lines of a signature base.
    if url.bytes().any(|byte| byte.is_ascii_control() || byte == b' ' || byte == b'\\') {
        return Err(MalformedUrl("holds a space, a backslash or a control character"));
    }
    let (scheme, default_port, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => ("https://", 443, rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => ("http://", 80, rest),
        _ => return Err(MalformedUrl("does not start with http:// or https://")),
    };
    let (rest, _fragment) = split_before(rest, &['#']);
    let (rest, query) = split_before(rest, &['?']);
    let (authority, path) = split_before(rest, &['/']);
    let authority = canonical_authority(authority, default_port)?;
    let target_uri = [scheme, &authority, &remove_dot_segments(normalize_escapes(path)?), query].concat();
    Ok(CanonicalUrl { target_uri, authority })
}

fn split_before<'a>(text: &'a str, marks: &[char]) -> (&'a str, &'a str) {
    text.split_at(text.find(marks).unwrap_or(text.len()))
}

fn canonical_authority(authority: &str, default_port: u16) -> Result<String, MalformedUrl> {
    let without_userinfo = authority.rsplit_once('@').map_or(authority, |(_, rest)| rest);
    let (mut host, port) = match without_userinfo.strip_prefix('[') {
        Some(bracketed) => match bracketed.split_once(']') {
            Some((address, port)) if address.parse::<Ipv6Addr>().is_ok() => {
                (format!("[{}]", address.to_ascii_lowercase()), port)
            }
            _ => return Err(MalformedUrl("has a malformed or zoned IPv6 address")),
        },
        None => {
            let (name, port) = split_before(without_userinfo, &[':']);
            (canonical_host_name(name)?, port)
        }
    };
    if !matches!(port, "" | ":") {
        let port = port
            .strip_prefix(':')
            .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))
            .and_then(|digits| digits.parse::<u16>().ok())
            .ok_or(MalformedUrl("has a malformed port, or an IPv6 address outside brackets"))?;
        if port != default_port {
            let _ = write!(host, ":{port}");
        }
    }
    Ok(host)
}

fn canonical_host_name(name: &str) -> Result<String, MalformedUrl> {
    let mut host = url::Host::parse(name).map_err(|_| MalformedUrl("has no valid host"))?.to_string();
    if host.ends_with('.') {
        host.pop();
    }
    if host.split('.').any(str::is_empty) {
        return Err(MalformedUrl("has an empty label in its host"));
    }
    Ok(host)
}

/// Decodes the escapes of unreserved characters and spells the others in upper case.
fn normalize_escapes(path: &str) -> Result<String, MalformedUrl> {
    let mut pieces = path.split('%');
    let mut out = String::with_capacity(path.len());
    out.extend(pieces.next());
    for piece in pieces {
        let mut byte = [0];
        let (digits, rest) = piece.split_at_checked(2).unwrap_or_default();
        hex::decode_to_slice(digits, &mut byte)
            .map_err(|_| MalformedUrl("has a malformed percent escape"))?;
        let [byte] = byte;
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            out.push(byte.into());
        } else {
            let _ = write!(out, "%{byte:02X}");
        }
        out.push_str(rest);
    }
    Ok(out)
}

/// Resolves `.` and `..` as RFC 3986 does, where an empty segment counts like any other.
fn remove_dot_segments(path: String) -> String {
    if !path.is_empty() && !path.contains("/.") {
        return path;
    }
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_url_agree() {
        for (url, canonical) in [
            ("HTTP://me:pw@Shop.Test.:080", "http://shop.test/"),
            ("https://straße.test:/x/y/..#top", "https://xn--strae-oqa.test/x/"),
            ("https://shop.test/../x/%2e/.y//%c3%a9?Q=%7e+'", "https://shop.test/x/.y//%C3%A9?Q=%7e+'"),
            ("http://[::ABCD]:443/?", "http://[::abcd]:443/?"),
        ] {
            assert_eq!(canonical_url(url).unwrap().target_uri, canonical);
            assert_eq!(canonical_url(canonical), canonical_url(url));
        }
    }

    #[test]
    fn an_ambiguous_url_is_refused() {
        for url in [
            "shop.test/x",
            "ftp://shop.test/",
            "https://shop.test:+1/",
            "https://shop.test:65536/",
            "https://[::1]1/",
            "https://shop.test\\@other.test/",
            "https://shop.test/%é",
            "https://shop.test/x\n\"@method\":GET",
        ] {
            assert!(canonical_url(url).is_err(), "{url}");
        }
    }
}
