//! What one seller declares, against what the configuration assumes.

use std::time::Duration;

use adcp_ledger_core::{Callbacks, Finding, Seller};
use adcp_ledger_protocol::{
    Capabilities, Failure, Replay,
    client::{Client, Credential, OAuth},
    keys::KeyDirectory,
};
use url::Url;

use crate::{
    config::{format_duration, is_loopback},
    output::count,
};

/// The remedy for a secret that cannot be read.
pub const SET_IT: &str = "Set the variable or create the file, for every process that needs it.";

/// The longest wait for one answer, whatever the seller's `timeout`.
const PATIENCE: Duration = Duration::from_secs(15);

pub async fn check(seller: &Seller, public_url: Option<&Url>) -> Vec<Finding> {
    let mut endpoint = seller.endpoint.clone();
    if let Credential::Token(secret) | Credential::OAuth(OAuth { client_secret: secret, .. }) =
        &endpoint.credential
        && let Err(error) = secret.reveal()
    {
        return vec![Finding::failure("credential", error, SET_IT)];
    }
    endpoint.timeout = endpoint.timeout.min(PATIENCE);
    let origin = endpoint.url.origin().ascii_serialization();
    let client = Client::new(endpoint);
    let capabilities = match client.prepare().await {
        Ok(capabilities) => capabilities,
        Err(failure @ Failure::Unauthenticated(_)) => {
            return vec![Finding::failure(
                "credential",
                failure,
                "Correct its token or oauth, or its auth_header.",
            )];
        }
        Err(failure) => {
            let remedy = "Check that it is up, and its url and protocol: for A2A, url is the base that serves the agent card.";
            return vec![Finding::failure("reachable", failure, remedy)];
        }
    };
    let mut findings = vec![
        Finding::ok("reachable", format!("answers at {origin}")),
        version(seller, &capabilities),
        replay(seller, capabilities.replay),
        match client.poll_tool().await {
            Ok(Some(tool)) => Finding::ok("poll tool", tool),
            Ok(None) => Finding::warning(
                "poll tool",
                "it has none, so a task whose callback is lost rests on a readback",
                "Ask the seller to offer get_task_status.",
            ),
            Err(failure) => {
                Finding::failure("poll tool", failure, "Ask the seller why its tools cannot be listed.")
            }
        },
    ];
    if let Ok(Some(false)) = client.offers("get_media_buys").await {
        let detail = "it has no get_media_buys, so an uncertain buy can only go to review";
        findings.push(Finding::warning("readback", detail, "Ask the seller to offer it."));
    }
    let required =
        ["required_for", "protocol_methods_required_for"].map(|list| &capabilities.request_signing[list]);
    if seller.endpoint.signing_key.is_none() && required.iter().any(|list| list.get(0).is_some()) {
        let remedy = "Add a [signing] key, and publish what `adcp-ledger keys jwks` prints.";
        findings.push(Finding::warning("signing", "it requires signatures on some requests", remedy));
    }
    findings.push(callbacks(seller, &capabilities, public_url).await);
    findings
}

fn version(seller: &Seller, capabilities: &Capabilities) -> Finding {
    let (ours, theirs) = (seller.endpoint.release.as_str(), &capabilities.supported_versions);
    let is_ours =
        |version: &String| version.strip_prefix(ours).is_some_and(|rest| !rest.starts_with(char::is_numeric));
    if theirs.iter().any(is_ours) {
        Finding::ok("version", format!("AdCP {ours}"))
    } else if theirs.is_empty() {
        Finding::warning(
            "version",
            "it lists no versions",
            format!("Confirm with the seller that it speaks AdCP {ours}."),
        )
    } else {
        let detail = format!("it speaks {}, not {ours}", theirs.join(", "));
        Finding::failure("version", detail, "Set its adcp_version to one that it speaks.")
    }
}

fn replay(seller: &Seller, replay: Replay) -> Finding {
    const CHECK: &str = "replay window";
    match (replay, seller.resend_window) {
        (_, Some(Duration::ZERO)) => Finding::ok(CHECK, "resend_window is 0s, so each write is sent once"),
        (Replay::Window(declared), ours) => {
            let window = declared.min(ours.unwrap_or(declared));
            Finding::ok(CHECK, format!("a write can be resent within {}", format_duration(window)))
        }
        (Replay::Unsupported, _) => Finding::warning(
            CHECK,
            "it does not replay, so each write is sent once and a lost reply is read back",
            "Ask the seller to support idempotency keys, or set resend_window = \"0s\" to accept this.",
        ),
        (Replay::Undeclared, _) => Finding::failure(
            CHECK,
            "it declares nothing about replay, so nothing will be sent to it",
            "Set its resend_window = \"0s\" to send each write once.",
        ),
    }
}

async fn callbacks(seller: &Seller, capabilities: &Capabilities, public_url: Option<&Url>) -> Finding {
    const CHECK: &str = "callbacks";
    let Some(public_url) = public_url.filter(|_| seller.callbacks != Callbacks::None) else {
        return Finding::ok(CHECK, "none are asked for");
    };
    if is_loopback(public_url) && !is_loopback(&seller.endpoint.url) {
        let remedy = "Set receiver.public_url to a public https URL, or remove it.";
        return Finding::warning(CHECK, "it cannot reach a public_url on loopback", remedy);
    }
    if seller.callbacks != Callbacks::Rfc9421 {
        return Finding::ok(CHECK, "authenticated by a secret per operation");
    }
    let directory = KeyDirectory::new(seller.endpoint.url.clone(), seller.jwks_url.clone());
    let remedy =
        "Set its jwks_url, or set callbacks to \"hmac\", \"bearer\" or \"none\" if it does not sign them.";
    match directory.refresh(async || Ok(capabilities.identity.clone())).await {
        Ok(keys) => {
            match keys.key_ids().filter(|id| keys.check(id, jiff::Timestamp::now()).is_ok()).count() {
                0 => {
                    Finding::failure(CHECK, format!("there is no usable key at {}", keys.location()), remedy)
                }
                usable => Finding::ok(
                    CHECK,
                    format!("{} at {}", count(usable as u64, "signing key"), keys.location()),
                ),
            }
        }
        Err(error) => Finding::failure(CHECK, error, remedy),
    }
}
