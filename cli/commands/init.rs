//! `init`: a configuration that works as it is, against the sandbox seller.

use std::path::Path;

use adcp_ledger_core::Error;
use adcp_ledger_protocol::signing::SigningKey;
use adcp_ledger_sandbox::samples;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::sandbox::DEFAULT_ADDRESS;
use crate::{
    args::Global,
    config,
    exit::Exit,
    files,
    output::{Cell, Output, Style, Table, plain},
};

const TEMPLATE: &str = include_str!("init.toml");

pub fn run(global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let path = &global.config;
    let taken = || Error::Config(format!("{} exists, and init overwrites nothing", path.display()));
    if path.exists() {
        return Err(taken().into());
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    let (secrets, request) = (folder.join("secrets"), folder.join("request.json"));
    files::create_private_dir(&secrets)?;
    let (mut table, mut written) = (Table::default(), Vec::new());
    // The configuration comes last, so that an init that was cut short can be run again.
    for (file, content, purpose) in [
        (secrets.join("api-token"), api_token() + "\n", "the buying agent's token"),
        (secrets.join("operator-token"), api_token() + "\n", "a person's token, for the console"),
        (secrets.join("sink-secret"), sink_secret() + "\n", "signs events, once you add a sink"),
        (
            secrets.join("signing-key.pem"),
            SigningKey::generate_pem(),
            "signs requests to sellers that want that",
        ),
        (request.clone(), format!("{:#}\n", samples::buy("async-1")), "a buy_products request to try"),
        (path.clone(), TEMPLATE.replace("SANDBOX_ADDRESS", DEFAULT_ADDRESS), "the configuration"),
    ] {
        let is_new = files::create(&file, &content)?;
        if !is_new && file == *path {
            return Err(taken().into());
        }
        let name = file.display().to_string();
        table.row([
            if is_new { "wrote" } else { "kept" }.into(),
            (&name).into(),
            Cell::styled(Style::Dim, purpose),
        ]);
        written.extend(is_new.then_some(name));
    }
    if out.json {
        out.json(&json!({ "written": written }))?;
        return Ok(Exit::Success);
    }
    table.print(out)?;
    let config = if path == Path::new(config::DEFAULT_PATH) {
        String::new()
    } else {
        format!(" --config {}", quoted(path))
    };
    out.line(format_args!(
        "\nNext, make a buy at the sandbox seller:\n\n  \
         adcp-ledger sandbox &\n  \
         adcp-ledger serve{config} &\n  \
         adcp-ledger submit{config} {} --seller sandbox --natural-key order-1 --wait 30\n\n\
         The console is then at http://127.0.0.1:8420/console, behind the operator's token.",
        quoted(&request)
    ))?;
    Ok(Exit::Success)
}

/// A new API token.
pub fn api_token() -> String {
    format!("adcp_{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>())
}

/// A new Standard Webhooks secret.
pub fn sink_secret() -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()))
}

/// A path as one word of a shell command.
pub fn quoted(path: &Path) -> String {
    let text = plain(&path.to_string_lossy()).into_owned();
    let is_bare = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_bare { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
