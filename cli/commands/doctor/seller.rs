//! What one seller declares and does, against what the configuration assumes. It is only read from.

use std::time::Duration;

use adcp_ledger_core::{Callbacks, Finding, Health, Seller};
use adcp_ledger_protocol::{
    Capabilities, Failure, Replay, Tool, Version,
    client::{Client, Transport},
    keys::KeyDirectory,
};
use url::Url;

use super::books::{self, Readback};
use crate::{
    config::{format_duration, is_loopback},
    output::count,
};

/// The remedy for a secret that cannot be read.
pub const SET_IT: &str = "Set the variable or create the file, for every process that needs it.";

/// The longest wait for one answer, whatever the seller's `timeout`.
const PATIENCE: Duration = Duration::from_secs(15);

/// One seller's report in the making.
struct Examination<'a> {
    seller: &'a Seller,
    client: Client,
    capabilities: std::sync::Arc<Capabilities>,
    /// Lines to put in its `[[sellers]]` entry.
    lines: Vec<String>,
}

pub async fn check(seller: &Seller, public_url: Option<&Url>) -> Vec<Finding> {
    let mut endpoint = seller.endpoint.clone();
    if let Some(error) = endpoint.secrets().find_map(|secret| secret.reveal().err()) {
        return vec![Finding::failure("credential", error, SET_IT)];
    }
    endpoint.timeout = endpoint.timeout.min(PATIENCE);
    let client = Client::new(endpoint);
    match client.prepare().await {
        Ok(capabilities) => {
            Examination { seller, client, capabilities, lines: Vec::new() }.run(public_url).await
        }
        Err(failure @ Failure::Unauthenticated(_)) => vec![refused_credential(&failure)],
        Err(failure) => {
            let text = failure.to_string();
            let remedy = if text.contains("trailing slash") {
                "Set its url to the one that answers."
            } else if text.contains("no connection") || text.contains("cannot be fetched") {
                "Check that it is up, and that its url is right."
            } else if text.contains("HTTP 403") {
                "If a gateway in front of it wants a key of its own, set that in its `headers`."
            } else {
                "Check its url and protocol. For A2A, url is the agent card, or the base that serves it."
            };
            vec![Finding::failure("reachable", text, remedy)]
        }
    }
}

pub fn refused_credential(failure: &Failure) -> Finding {
    Finding::failure("credential", failure, "Correct its token or oauth, its auth_header, or its headers.")
}

impl Examination<'_> {
    async fn run(mut self, public_url: Option<&Url>) -> Vec<Finding> {
        let origin = self.seller.endpoint.url.origin().ascii_serialization();
        let mut findings = vec![Finding::ok("reachable", format!("answers at {origin}"))];
        findings.extend([self.version(), self.replay()]);
        findings.extend(self.purchase_tools().await);
        let poll_tool = self.client.poll_tool().await;
        findings.push(match &poll_tool {
            Ok(Some(tool)) => Finding::ok("poll tool", tool),
            Ok(None) => {
                Finding::warning("poll tool", "it has none", "Ask the seller to offer get_task_status.")
            }
            Err(failure) => Finding::failure("poll tool", failure, "Ask the seller why it cannot be polled."),
        });
        let (readback, books) = books::check(self.seller, &self.client).await;
        findings.extend(books);
        findings.extend(self.signing());
        let public_url = public_url.filter(|_| self.seller.callbacks != Callbacks::None);
        let callbacks = self.callbacks(public_url).await;
        let calls_back = public_url.is_some() && callbacks[0].health == Health::Ok;
        findings.extend(callbacks);
        let remedy = "AdCP requires this of the seller. Ask it to correct its capabilities.";
        // AdCP admits only HTTPS in an identity, so a seller on plain HTTP cannot declare one.
        let is_secure = self.seller.endpoint.url.scheme() == "https";
        let applies = |fault: &&str| public_url.is_some() && (is_secure || !fault.starts_with("identity."));
        let faults = self.capabilities.onboarding_faults().into_iter().filter(applies);
        findings.extend(faults.map(|fault| Finding::warning("onboarding", fault, remedy)));
        // A seller that nothing can be bought from has no outlook.
        if !findings
            .iter()
            .any(|it| it.health == Health::Failure && ["credential", "version"].contains(&it.check))
        {
            findings.extend(self.outlook(readback, matches!(poll_tool, Ok(Some(_))), calls_back));
        }
        if !self.lines.is_empty() {
            findings.push(Finding::warning(
                "recommended",
                "in its [[sellers]] entry:",
                self.lines.join("\n"),
            ));
        }
        findings
    }

    fn version(&mut self) -> Finding {
        const CHECK: &str = "version";
        let (ours, theirs) = (self.seller.endpoint.version(), &self.capabilities.supported_versions);
        let wording = self.client.wording("get_adcp_capabilities");
        let is_ours = |listed: &String| {
            listed
                .strip_prefix(&ours.to_string())
                .is_some_and(|patch| patch.is_empty() || patch.starts_with('.'))
        };
        let spoken = theirs.iter().chain(&wording.version).filter_map(|it| it.parse::<Version>().ok());
        let best = spoken.max_by_key(|it| (it.release, it.prerelease.is_none()));
        let refuses_members = wording.without.iter().any(|member| member.starts_with("adcp_"));
        match best {
            _ if refuses_members && (best.is_none() || theirs.iter().any(is_ours)) => Finding::failure(
                CHECK,
                "it refuses the members adcp_version or adcp_major_version, which every write carries",
                "Ask the seller to accept them. Prebid's sales agent does so with ENVIRONMENT=production, \
                 and not in its development mode.",
            ),
            _ if theirs.iter().any(is_ours) => Finding::ok(CHECK, format!("AdCP {ours}")),
            None if theirs.is_empty() => {
                Finding::ok(CHECK, format!("it lists no versions, and accepts {ours}"))
            }
            best => {
                self.lines.extend(best.iter().map(|best| format!("adcp_version = \"{best}\"")));
                let spoken =
                    best.filter(|_| theirs.is_empty()).map_or(theirs.join(", "), |it| it.to_string());
                Finding::failure(
                    CHECK,
                    format!("it speaks {spoken}, not {ours}"),
                    "Set its adcp_version to one that it speaks.",
                )
            }
        }
    }

    fn replay(&mut self) -> Finding {
        const CHECK: &str = "replay window";
        match (self.capabilities.replay, self.seller.resend_window) {
            (_, Some(Duration::ZERO)) => {
                Finding::ok(CHECK, "resend_window is 0s, so each write is sent once")
            }
            (Replay::Window(declared), ours) => {
                let window = declared.min(ours.unwrap_or(declared));
                Finding::ok(CHECK, format!("a write can be resent within {}", format_duration(window)))
            }
            (Replay::Unsupported, _) => Finding::warning(
                CHECK,
                "it does not replay, so each write is sent once and a lost reply is read back",
                "Ask the seller to support idempotency keys, or set resend_window = \"0s\" to accept this.",
            ),
            (Replay::Undeclared, _) => {
                self.lines.push("resend_window = \"0s\"".into());
                let detail = "it declares nothing about replay, so nothing will be sent to it";
                Finding::failure(CHECK, detail, "Set its resend_window = \"0s\" to send each write once.")
            }
        }
    }

    async fn purchase_tools(&self) -> Option<Finding> {
        let mut offered = Vec::new();
        for tool in Tool::PURCHASES {
            offered.extend(self.client.offers(tool).await.ok()??.then_some(*tool));
        }
        Some(match offered[..] {
            [] => {
                Finding::warning("tools", "it lists no tool that buys", "Check that url is a sales agent's.")
            }
            [only] if only != "buy_products" => Finding::ok("tools", format!("buy with tool = \"{only}\"")),
            _ => Finding::ok("tools", offered.join(", ")),
        })
    }

    fn signing(&self) -> Option<Finding> {
        let lists = ["required_for", "protocol_methods_required_for"];
        let is_required = lists.iter().any(|list| self.capabilities.request_signing[list].get(0).is_some());
        let shares_secret = matches!(self.seller.callbacks, Callbacks::Hmac | Callbacks::Bearer)
            && self.capabilities.request_signing["supported"] == true;
        let remedy = "Add a [signing] key, and publish what `adcp-ledger keys jwks` prints.";
        (self.seller.endpoint.signing_key.is_none() && (is_required || shares_secret))
            .then(|| Finding::warning("signing", "it requires signatures on some requests", remedy))
    }

    /// The first finding says whether callbacks will be accepted.
    async fn callbacks(&mut self, public_url: Option<&Url>) -> Vec<Finding> {
        const CHECK: &str = "callbacks";
        let Some(public_url) = public_url else { return vec![Finding::ok(CHECK, "none are asked for")] };
        if is_loopback(public_url) && !is_loopback(&self.seller.endpoint.url) {
            let remedy = "Set receiver.public_url to a public https URL, or remove it.";
            return vec![Finding::warning(CHECK, "it cannot reach a public_url on loopback", remedy)];
        }
        let declared = &self.capabilities.webhook_signing;
        let (signs, has_hmac) = (declared["supported"] == true, declared["legacy_hmac_fallback"] == true);
        let fallback = format!("callbacks = \"{}\"", if has_hmac { "hmac" } else { "bearer" });
        let finding = match self.seller.callbacks {
            Callbacks::Hmac if !has_hmac => {
                let detail =
                    "it does not declare HMAC, and Prebid's sales agent signs other bytes than it sends";
                Finding::warning(
                    CHECK,
                    detail,
                    format!("Set {fallback}, unless you have seen its HMAC verify."),
                )
            }
            Callbacks::Rfc9421 => match self.keys().await {
                Ok(findings) => return findings,
                Err(why) if signs => {
                    return vec![Finding::failure(
                        CHECK,
                        why,
                        "Ask the seller to correct that, or set its jwks_url.",
                    )];
                }
                Err(why) => {
                    let detail = format!("it declares no signed callbacks, and {why}");
                    Finding::failure(CHECK, detail, format!("Set {fallback}, or \"none\" to poll."))
                }
            },
            _ => return vec![Finding::ok(CHECK, "authenticated by a secret per operation")],
        };
        self.lines.push(fallback);
        vec![finding]
    }

    async fn keys(&self) -> Result<Vec<Finding>, String> {
        let directory = KeyDirectory::new(self.seller.endpoint.url.clone(), self.seller.jwks_url.clone())
            .with_publishers(self.seller.publishers.clone());
        let keys =
            directory.refresh(async || Ok(self.capabilities.clone())).await.map_err(|it| it.to_string())?;
        let pins: Vec<_> = keys.pinned_by().map(Url::as_str).collect();
        let place = if pins.is_empty() {
            format!("at {}", keys.location())
        } else {
            format!("pinned by {}", pins.join(" and "))
        };
        let usable = keys.key_ids().filter(|id| keys.check(id, jiff::Timestamp::now()).is_ok()).count();
        if usable == 0 {
            return Err(format!("there is no usable key {place}"));
        }
        let unread = keys.unread_pins().iter().map(|why| {
            Finding::warning(
                "key pins",
                why,
                "A pin there is not honoured. Name the publishers that you buy on in `publishers`.",
            )
        });
        let found = Finding::ok("callbacks", format!("{} {place}", count(usable as u64, "signing key")));
        Ok([found].into_iter().chain(unread).collect())
    }

    /// What will reach its outcome by itself at this seller, and what will wait for a person.
    fn outlook(&self, readback: Readback, polls: bool, calls_back: bool) -> Vec<Finding> {
        let (mut alone, mut person) = (vec!["a write that it answers at once"], Vec::new());
        match (polls, calls_back) {
            (true, _) => alone.push("a task, such as a buy held for approval"),
            (false, true) => {
                alone.push("a task whose callback arrives");
                person.push("a task whose callback is lost");
            }
            (false, false) => person.push("a task, such as a buy held for approval"),
        }
        if !polls && self.seller.endpoint.transport == Transport::A2a {
            person.pop();
            person.push("a task that it neither calls back for nor shows as finished in GetTask");
        }
        match readback {
            Readback::Marked => alone.push("a purchase whose reply is lost"),
            Readback::Untried => alone.push("a purchase whose reply is lost, if its list then shows the buy"),
            Readback::Unmarked => {
                alone.push("a purchase whose reply is lost, if one new buy has its terms");
                person.push("lost replies to purchases that are alike in products and budget");
            }
            Readback::Unusable => person.push("a purchase whose reply is lost"),
        }
        let remedy = "Each becomes needs-review, and its reason says what to ask the seller.";
        let mut findings = vec![Finding::ok("settles alone", alone.join("; "))];
        findings.extend(
            (!person.is_empty()).then(|| Finding::warning("needs a person", person.join("; "), remedy)),
        );
        findings
    }
}
