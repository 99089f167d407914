//! `freeze` and `thaw`.

use adcp_ledger_core::{Role, Tenants};
use serde_json::json;

use crate::{
    args::Global,
    exit::Exit,
    output::{Output, plain},
    session::Session,
};

#[derive(clap::Args)]
pub struct Freeze {
    /// Only writes to this seller
    #[arg(long, value_name = "ID")]
    seller: Option<String>,
    /// Why
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

#[derive(clap::Args)]
pub struct Thaw {
    #[command(flatten)]
    what: Freeze,
    /// After a restore, thaw without first adopting what was bought since the backup
    #[arg(long)]
    unchecked: bool,
}

impl Freeze {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open(global).await?;
        let caller = session.operator()?;
        session.ledger.freeze(&caller, self.seller.as_deref(), self.note.as_deref()).await?;
        print_freezes(&session, &Tenants::one(caller.tenant), out).await
    }
}

impl Thaw {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open_for_calls(global).await?;
        let (admin, directory, Freeze { seller, note }) =
            (session.ledger.admin(), session.directory(), self.what);
        let operator = session.operator_principal();
        // A restore freezes every tenant, so a thaw that names none is for all of the operator's.
        let freezes = session.ledger.queries().freezes(&operator.tenants).await?;
        let is_restored = freezes.iter().any(|freeze| freeze.frozen_by.is_none());
        let tenants = match (&global.tenant, &seller) {
            (None, None) if is_restored => operator.tenants.clone(),
            _ => Tenants::one(session.operator()?.tenant),
        };
        let names = match &tenants {
            Tenants::All => admin.tenants(directory).await?,
            Tenants::Named(names) => names.clone(),
        };
        for tenant in &names {
            let caller = operator.caller(Some(tenant))?;
            admin.thaw(directory, &caller, seller.as_deref(), note.as_deref(), self.unchecked).await?;
        }
        if tenants == Tenants::All && operator.role == Role::Operator {
            admin.thaw_all().await?;
        }
        print_freezes(&session, &tenants, out).await
    }
}

async fn print_freezes(session: &Session, tenants: &Tenants, out: &Output) -> anyhow::Result<Exit> {
    let freezes = session.ledger.queries().freezes(tenants).await?;
    if out.json {
        out.json(&json!({ "items": freezes }))?;
    } else if freezes.is_empty() {
        out.line("Nothing is frozen.")?;
    } else {
        freezes.iter().try_for_each(|freeze| out.line(plain(&freeze.to_string())))?;
    }
    Ok(Exit::Success)
}
