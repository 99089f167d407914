//! Commands on the whole deployment. They need its secrets, and act as no principal.

use adcp_ledger_core::Error;
use serde_json::json;

use crate::{
    args::Global,
    config::{Config, Keys},
    exit::Exit,
    output::{Output, count, note},
    session::Database,
};

pub async fn migrate(global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let config = Config::load(&global.config)?;
    let database = Database::open(&config, Keys::Optional, None).await?;
    let applied = crate::migrate::migrate(&database.ledger).await?;
    database.feed_streams(&config).await;
    let sentence = match applied {
        0 => "The schema is up to date.".into(),
        _ => format!("Applied {}. The schema is up to date.", count(applied as u64, "migration")),
    };
    out.either(&json!({ "applied": applied }), sentence)?;
    Ok(Exit::Success)
}

pub fn jwks(global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let keys: Vec<_> =
        Config::load(&global.config)?.signing_keys()?.iter().map(|key| key.public_jwk()).collect();
    if keys.is_empty() {
        let why = "there is no [signing] key: make one with `openssl genpkey -algorithm ed25519`";
        return Err(Error::Config(why.into()).into());
    }
    out.line(format_args!("{:#}", json!({ "keys": keys })))?;
    Ok(Exit::Success)
}

pub async fn reseal(global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let database = Database::open(&Config::load(&global.config)?, Keys::Needed, None).await?;
    let resealed = database.ledger.admin().reseal().await?;
    let sentence = format!("Moved {} to the first ledger key.", count(resealed, "row"));
    out.either(&json!({ "resealed": resealed }), sentence)?;
    Ok(Exit::Success)
}

pub async fn forget(global: &Global, out: &Output, is_confirmed: bool) -> anyhow::Result<Exit> {
    let config = Config::load(&global.config)?;
    // With no key of its own, it would give up on all of them.
    config.check_ledger_keys()?;
    let database = Database::open(&config, Keys::Optional, None).await?;
    let admin = database.ledger.admin();
    if !is_confirmed {
        let keys = match admin.missing_keys().await {
            Ok(keys) if keys.is_empty() => {
                out.either(&json!({ "dropped": 0 }), "No ledger key is missing.")?;
                return Ok(Exit::Success);
            }
            Ok(keys) => format!(" (fingerprint {})", keys.join(", ")),
            Err(Error::NotMigrated) => String::new(),
            Err(error) => return Err(error.into()),
        };
        let why = format!(
            "this drops for good every request, result and piece of evidence under a ledger key that is not in \
             database.keys{keys}: if that key cannot be found, stop every process, back up, and add --yes"
        );
        return Err(Error::Config(why).into());
    }
    let dropped = admin.forget_missing_keys().await?;
    let sentence = format!("Dropped {} that no configured ledger key opens.", count(dropped, "value"));
    out.either(&json!({ "dropped": dropped }), sentence)?;
    Ok(Exit::Success)
}

const AFTER_A_RESTORE: &str = "
Next:

  adcp-ledger serve                        # reads back what was open at the backup
  adcp-ledger reconcile                    # shows what still differs; --adopt takes it in
  adcp-ledger thaw                         # lets writes go again
  adcp-ledger list --state needs-review    # unsent at the backup: dispatch or cancel each";

pub async fn restored(global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let database = Database::open(&Config::load(&global.config)?, Keys::Needed, None).await?;
    let open = database.ledger.admin().restored().await?;
    // The freeze is what makes it safe, and `thaw` looks again, so a seller that is down is no failure here.
    let (adopted, has_read_all) =
        super::reconcile::adopt_lost_buys(global, out).await.unwrap_or_else(|error| {
            note(format_args!("The sellers' books were not compared: {error}"));
            (0, false)
        });
    let sentence = format!(
        "Every tenant is frozen. Went through {}, and adopted {} from after the backup.{}",
        count(open, "open operation"),
        count(adopted, "media buy"),
        if has_read_all { "" } else { " Some books could not be read." }
    );
    out.either(&json!({"open_operations": open, "adopted": adopted, "all_read": has_read_all}), sentence)?;
    if !out.json {
        out.line(AFTER_A_RESTORE)?;
    }
    Ok(Exit::Success)
}
