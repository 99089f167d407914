//! `reconcile`.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek, Write},
};

use adcp_ledger_core::{
    Adoption, Caller, Decimal, Difference, Error, Money, Reconcile as Request, Reconciled,
};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use crate::{
    args::Global,
    config::{Config, Keys},
    exit::Exit,
    output::{Output, Style, count, note, plain, to_json},
    session::Database,
};

/// The kinds of finding, as they are named in JSON. All but the last leave something for a person.
const KINDS: [&str; 5] = ["unknown", "missing", "differing", "unread", "adopted"];

#[derive(clap::Args)]
pub struct Reconcile {
    /// Only this seller
    #[arg(long, value_name = "ID")]
    seller: Option<String>,
    /// Take unknown buys, and the sellers' budgets, into the ledger
    #[arg(long)]
    adopt: bool,
}

/// Prints findings as they come. JSON groups them by kind, so there they wait in files, and not in memory.
struct Printer<'a> {
    out: &'a Output,
    bar: ProgressBar,
    counts: [u64; KINDS.len()],
    files: [Option<BufWriter<File>>; KINDS.len()],
}

impl Reconcile {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let adopt = if self.adopt { Adoption::All } else { Adoption::Nothing };
        let printer = compare(global, self.seller.as_deref(), adopt, out).await?;
        Ok(printer.finish(self.adopt)?)
    }
}

/// Adopts the buys that carry the ledger's marker. Gives how many, and whether every account could be read.
pub async fn adopt_lost_buys(global: &Global, out: &Output) -> anyhow::Result<(u64, bool)> {
    let Printer { bar, counts: [.., unread, adopted], .. } =
        compare(global, None, Adoption::Marked, out).await?;
    bar.finish_and_clear();
    Ok((adopted, unread == 0))
}

async fn compare<'a>(
    global: &Global,
    seller: Option<&str>,
    adopt: Adoption,
    out: &'a Output,
) -> anyhow::Result<Printer<'a>> {
    let config = Config::load(&global.config)?;
    let database = Database::open(&config, Keys::Needed, config.signing_keys()?.first()).await?;
    let plan = plan(global, &database, seller, adopt).await?;
    for (caller, request) in &plan {
        config.check_credential_of(&caller.tenant, &request.seller)?;
    }
    let style = ProgressStyle::with_template("{spinner} {msg}: {human_pos} media buys compared  {elapsed}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let mut printer = Printer { out, bar, counts: Default::default(), files: Default::default() };
    for (caller, request) in &plan {
        printer.bar.set_message(format!("{}, {}", caller.tenant, request.seller));
        let mut printed = Ok(());
        let print = |finding| {
            if printed.is_ok() {
                printed = printer.print(finding);
            }
        };
        database.ledger.admin().reconcile(caller, request, print).await?;
        printed?;
    }
    Ok(printer)
}

/// Every tenant and seller that is in scope, each with the principal of the highest role that covers it.
async fn plan(
    global: &Global,
    database: &Database,
    seller: Option<&str>,
    adopt: Adoption,
) -> Result<Vec<(Caller, Request)>, Error> {
    let (admin, directory) = (database.ledger.admin(), &database.directory);
    let mut principals = directory.principals();
    principals.retain(|it| global.principal.as_ref().is_none_or(|id| *id == it.id));
    let tenants = match &global.tenant {
        Some(tenant) => vec![tenant.clone()],
        None => admin.tenants(directory).await?,
    };
    let mut plan = Vec::new();
    for tenant in &tenants {
        let covering = principals.iter().filter(|it| it.tenants.contains(tenant));
        let Some(principal) = covering.rev().max_by_key(|it| it.role) else { continue };
        for mut request in admin.reconciliations(directory, tenant).await? {
            if seller.is_none_or(|id| id == request.seller) {
                request.adopt = adopt;
                plan.push((principal.caller(Some(tenant))?, request));
            }
        }
    }
    if plan.is_empty() {
        return Err(Error::Config("no configured seller matches that seller, tenant and principal".into()));
    }
    Ok(plan)
}

impl Printer<'_> {
    fn print(&mut self, finding: Reconciled) -> io::Result<()> {
        let (kind, item, line) = match &finding {
            Reconciled::Compared(buys) => {
                self.bar.inc(*buys as u64);
                return Ok(());
            }
            Reconciled::Unknown(it) => (0, to_json(it)?, describe(it)),
            Reconciled::Missing(it) => (1, to_json(it)?, describe(it)),
            Reconciled::Differing(it) => (2, to_json(it)?, describe(it)),
            Reconciled::Unread(it) => {
                let account = it.account.as_ref().map_or("the list of all accounts".into(), account_name);
                (3, to_json(it)?, format!("{}  {}  {account}: {}", it.tenant, it.seller, it.error))
            }
            Reconciled::Adopted(it) => (4, to_json(it)?, describe(it)),
        };
        self.counts[kind] += 1;
        if !self.out.json {
            let style = if matches!(finding, Reconciled::Adopted(_)) { Style::Green } else { Style::Yellow };
            let label = self.out.paint(style, &format!("{:9}", KINDS[kind]));
            return self.bar.suspend(|| self.out.line(format_args!("{label}  {}", plain(&line))));
        }
        match &mut self.files[kind] {
            Some(file) => write!(file, ",{item}"),
            none => write!(none.insert(BufWriter::new(tempfile::tempfile()?)), "{item}"),
        }
    }

    fn finish(self, has_adopted: bool) -> io::Result<Exit> {
        let (out, compared) = (self.out, self.bar.position());
        self.bar.finish_and_clear();
        let [unknown, missing, differing, unread, adopted] = self.counts;
        let agrees = unknown + missing + differing + unread == 0;
        if out.json {
            out.write(format!(r#"{{"compared":{compared}"#).as_bytes())?;
            for (kind, file) in KINDS.into_iter().zip(self.files) {
                out.write(format!(r#","{kind}":["#).as_bytes())?;
                file.map(|file| copy(file, out)).transpose()?;
                out.write(b"]")?;
            }
            out.line("}")?;
        } else {
            let adopted = if adopted > 0 { format!(" and adopted {adopted}") } else { String::new() };
            let verdict = match agrees {
                true => "The books agree.".into(),
                false => format!(
                    "{unknown} unknown to the ledger, {missing} missing at the seller, {differing} with another budget, {} not read.",
                    count(unread, "account")
                ),
            };
            out.line(format_args!("Compared {}{adopted}. {verdict}", count(compared, "media buy")))?;
            if unknown + differing > 0 && !has_adopted {
                note("To take the sellers' buys and budgets into the ledger, add --adopt.");
            }
        }
        Ok(if agrees { Exit::Success } else { Exit::Open })
    }
}

fn copy(file: BufWriter<File>, out: &Output) -> io::Result<()> {
    let (mut file, mut chunk) = (file.into_inner()?, vec![0; 64 << 10]);
    file.rewind()?;
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(()),
            length => out.write(&chunk[..length])?,
        }
    }
}

fn describe(it: &Difference) -> String {
    let amount =
        |amount: Decimal| it.currency.map_or(amount.to_string(), |code| Money::new(amount, code).to_string());
    let parts = [
        it.status.clone(),
        it.ledger_budget.map(|budget| format!("{} in the ledger", amount(budget))),
        it.seller_budget.map(|budget| format!("{} at the seller", amount(budget))),
        it.operation_id.as_ref().map(|id| format!("operation {id}")),
        it.note.clone(),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    format!("{}  {}  {}  {}", it.tenant, it.seller, it.media_buy_id, parts.join(", "))
}

fn account_name(account: &Value) -> String {
    format!("account {}", account["account_id"].as_str().map_or_else(|| account.to_string(), Into::into))
}
