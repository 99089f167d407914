//! From a seller's agent URL to the place of its keys.

use std::collections::BTreeSet;

use serde_json::Value;
use url::Url;

use super::{KeyFetchError, items, parse_document, well_known};
use crate::{
    net::{FetchError, Fetcher},
    signing::canonical_url,
};

const BRAND: &str = "brand.json";
const MAX_BRAND_BYTES: usize = 256 << 10;
const MAX_WWW_HOPS: usize = 3;
const MAX_URL_BYTES: usize = 2048;

/// Where a seller's keys are, and the origin that speaks for them.
pub(super) struct Location {
    pub(super) jwks: Url,
    pub(super) issuer: Url,
}

/// A `brand.json`, with the URL that served it.
struct Brand {
    url: Url,
    document: Value,
}

/// Follows the chain from `identity`, which is that member of the seller's capabilities. Pinned keys
/// need not be where it says that its own are.
pub(super) async fn locate(
    fetcher: &Fetcher,
    agent: &Url,
    identity: &Value,
    is_pinned: bool,
) -> Result<Location, KeyFetchError> {
    let origin_of = |purpose: &str| {
        let declared = identity["key_origins"][purpose].as_str()?;
        Some(if declared.contains("://") { parse_url(declared) } else { host_url(declared) })
    };
    let origin = |purpose| origin_of(purpose).flatten().map(|url| url.origin());
    if origin("governance_signing").is_some_and(|own| {
        ["request_signing", "webhook_signing"].iter().any(|it| origin(it) == Some(own.clone()))
    }) {
        let problem = "identity.key_origins.governance_signing must be an origin of its own, and is shared";
        return Err(KeyFetchError::at("capabilities", agent, problem));
    }
    let brand = match &identity["brand_json_url"] {
        Value::Null => derived_brand(fetcher, agent).await?,
        declared => Some(declared_brand(fetcher, agent, declared).await?),
    };
    let location = match brand {
        Some(brand) => Location { jwks: brand.jwks_url(agent)?, issuer: brand.url },
        // The operator named this origin, and the seller points to no other.
        None => Location { jwks: well_known(agent, "jwks.json"), issuer: agent.clone() },
    };
    if !is_pinned
        && origin_of("webhook_signing")
            .is_some_and(|origin| origin.as_ref().map(host) != Some(host(&location.jwks)))
    {
        let problem = "not on the host that the capabilities name in identity.key_origins.webhook_signing";
        return Err(KeyFetchError::at("the JWKS", &location.jwks, problem));
    }
    Ok(location)
}

async fn declared_brand(fetcher: &Fetcher, agent: &Url, declared: &Value) -> Result<Brand, KeyFetchError> {
    let url = declared.as_str().and_then(parse_url);
    let url =
        url.ok_or_else(|| KeyFetchError("capabilities: identity.brand_json_url is not a URL".into()))?;
    let brand = Brand::fetch_existing(fetcher, url.clone()).await?.follow_pointer(fetcher).await?;
    if !may_speak_for(agent, &url, &brand.document) {
        let problem =
            format_args!("on another domain, and authorized_operators does not list {}", site(agent));
        return Err(KeyFetchError::at(BRAND, &url, problem));
    }
    Ok(brand)
}

/// Looks on the agent's origin, then on its registrable domain.
async fn derived_brand(fetcher: &Fetcher, agent: &Url) -> Result<Option<Brand>, KeyFetchError> {
    let apex = host_url(site(agent)).filter(|apex| host(apex) != host(agent));
    for origin in [Some(agent), apex.as_ref()].into_iter().flatten() {
        if let Some(brand) = Brand::fetch(fetcher, well_known(origin, BRAND), MAX_WWW_HOPS).await? {
            return brand.follow_pointer(fetcher).await.map(Some);
        }
    }
    Ok(None)
}

impl Brand {
    async fn fetch(fetcher: &Fetcher, mut url: Url, mut hops: usize) -> Result<Option<Self>, KeyFetchError> {
        loop {
            match fetcher.get(&url, MAX_BRAND_BYTES).await {
                Ok(bytes) => return Ok(Some(Self { document: parse_document(BRAND, &url, &bytes)?, url })),
                Err(FetchError::NotFound) => return Ok(None),
                Err(FetchError::Redirect(target)) if hops > 0 && is_www_hop(&url, &target) => {
                    (url, hops) = (*target, hops - 1);
                }
                Err(error) => return Err(KeyFetchError::at(BRAND, &url, error)),
            }
        }
    }

    async fn fetch_existing(fetcher: &Fetcher, url: Url) -> Result<Self, KeyFetchError> {
        let missing = KeyFetchError::at(BRAND, &url, FetchError::NotFound);
        Self::fetch(fetcher, url, 0).await?.ok_or(missing)
    }

    /// The document that this one stands in for, or else this one.
    async fn follow_pointer(self, fetcher: &Fetcher) -> Result<Self, KeyFetchError> {
        let Some(target) = self.pointer()? else { return Ok(self) };
        let brand = Self::fetch_existing(fetcher, target).await?;
        match brand.pointer()? {
            None => Ok(brand),
            Some(_) => Err(brand.error("it points elsewhere again, and only one pointer is followed")),
        }
    }

    fn pointer(&self) -> Result<Option<Url>, KeyFetchError> {
        let target = match (self.document["authoritative_location"].as_str(), self.document["house"].as_str())
        {
            (Some(location), _) => parse_url(location),
            (None, Some(house)) => host_url(house).map(|house| well_known(&house, BRAND)),
            (None, None) => return Ok(None),
        };
        target.map(Some).ok_or_else(|| self.error("its authoritative_location or house is malformed"))
    }

    /// A portfolio may list the agent once for the house and once for each brand, if they agree on its keys.
    fn jwks_url(&self, agent: &Url) -> Result<Url, KeyFetchError> {
        let wanted =
            canonical_url(agent.as_str()).map_err(|error| KeyFetchError::at("the agent", agent, error))?;
        let is_ours = |entry: &&Value| {
            entry["url"].as_str().is_some_and(|url| canonical_url(url).as_ref() == Ok(&wanted))
        };
        let owners = match &self.document["house"] {
            house @ Value::Object(_) => [house].into_iter().chain(items(&self.document["brands"])).collect(),
            _ => vec![&self.document],
        };
        let mut found = BTreeSet::new();
        for owner in owners {
            let mut entries = items(&owner["agents"]).iter().filter(is_ours);
            let Some(entry) = entries.next() else { continue };
            if entries.next().is_some() {
                return Err(self.error("it lists the agent's URL more than once"));
            }
            found.insert(match &entry["jwks_uri"] {
                Value::Null => well_known(agent, "jwks.json"),
                uri => uri.as_str().and_then(parse_url).ok_or_else(|| self.error("jwks_uri is not a URL"))?,
            });
        }
        match found.pop_first() {
            Some(url) if found.is_empty() => Ok(url),
            Some(_) => Err(self.error("its entries for the agent disagree about jwks_uri")),
            None => Err(self.error("no entry in agents has the agent's URL (a trailing slash counts)")),
        }
    }

    fn error(&self, problem: &str) -> KeyFetchError {
        KeyFetchError::at(BRAND, &self.url, problem)
    }
}

fn may_speak_for(agent: &Url, brand_url: &Url, document: &Value) -> bool {
    let mut operators = items(&document["authorized_operators"])
        .iter()
        .filter_map(|entry| host_url(entry["domain"].as_str()?));
    site(brand_url) == site(agent) || operators.any(|operator| host(&operator) == site(agent))
}

/// Whether a redirect changes nothing but a leading `www`.
pub(super) fn is_www_hop(from: &Url, to: &Url) -> bool {
    let adds_www = |bare, www| host(www).strip_prefix("www.") == Some(host(bare));
    (adds_www(from, to) || adds_www(to, from))
        && (from.scheme(), from.port(), from.path()) == (to.scheme(), to.port(), to.path())
}

fn parse_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|_| text.len() <= MAX_URL_BYTES)
}

/// The HTTPS origin of a bare host name.
pub(super) fn host_url(name: &str) -> Option<Url> {
    parse_url(&format!("https://{}", url::Host::parse(name).ok()?))
}

fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_end_matches('.')
}

/// The registrable domain, or the whole host where there is none, as for an IP address.
fn site(url: &Url) -> &str {
    url.domain().and_then(|_| psl::domain_str(host(url))).unwrap_or(host(url))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn a_brand_speaks_for_its_own_domain_and_for_operators_that_it_lists() {
        let document = json!({"authorized_operators": [{"domain": "Operator.example"}]});
        for (agent, brand, allowed) in [
            ("https://ads.shop.example", "https://www.shop.example.", true),
            ("https://eu.operator.example", "https://shop.example", true),
            ("https://other.example", "https://shop.example", false),
            ("https://a.co.uk", "https://b.co.uk", false),
            ("https://a.github.io", "https://b.github.io", false),
            ("https://192.0.2.1", "https://198.51.2.1", false),
        ] {
            assert_eq!(may_speak_for(&url(agent), &url(brand), &document), allowed, "{agent}");
        }
    }

    #[test]
    fn a_redirect_may_only_add_or_drop_www() {
        let (bare, www) = (url("https://shop.example/b"), url("https://www.shop.example/b"));
        assert!(is_www_hop(&bare, &www) && is_www_hop(&www, &bare));
        for other in ["https://cdn.shop.example/b", "http://www.shop.example/b", "https://www.shop.example/c"]
        {
            assert!(!is_www_hop(&bare, &url(other)), "{other}");
        }
    }

    #[test]
    fn exactly_one_place_for_the_keys_must_be_named() {
        let agent = url("https://shop.example/mcp");
        let find = |document| Brand { url: agent.clone(), document }.jwks_url(&agent).map(String::from);
        let plain = json!({"url": "https://SHOP.example:443/mcp"});
        let hosted = json!({"url": agent, "jwks_uri": "https://keys.example/1"});

        assert_eq!(find(json!({"agents": [plain]})).unwrap(), "https://shop.example/.well-known/jwks.json");
        let portfolio = |house| json!({"house": {"agents": [house]}, "brands": [{"agents": [hosted]}]});
        assert_eq!(find(portfolio(&hosted)).unwrap(), "https://keys.example/1");
        for (document, problem) in [
            (portfolio(&plain), "disagree"),
            (json!({"agents": [plain, plain]}), "more than once"),
            (json!({"agents": [{"url": "https://shop.example/mcp/"}]}), "no entry"),
        ] {
            assert!(find(document).unwrap_err().0.contains(problem), "{problem}");
        }
    }

    #[test]
    fn a_house_is_a_bare_host_name() {
        let pointer =
            |house| Brand { url: url("https://a.example"), document: json!({"house": house}) }.pointer();
        assert_eq!(pointer("house.example"), Ok(Some(url("https://house.example/.well-known/brand.json"))));
        assert!(pointer("house.example/x").is_err() && pointer("me@house.example").is_err());
    }
}
