//! Readback: looking for a write among the seller's media buys. One scan of an account serves every
//! operation that is in doubt there, and keeps only what concerns them.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use adcp_ledger_protocol::{client::Client, json};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    Error, Ledger, Reason, State,
    operations::commit::{Change, raw},
    operations::dispatch::Reach,
    rules::machine::{Finding, Input, Kind, Policy, Verdict, Work, decide},
    rules::redact::{self, Scrubber},
    rules::request::{is_plain_text, marked_operation},
    sellers::peers::Peer,
    store::Find,
    store::snapshot::Snapshot,
};

const ALL_STATUSES: [&str; 7] =
    ["pending_creatives", "pending_start", "active", "paused", "completed", "rejected", "canceled"];
const MAX_PAGES: usize = 20_000;
/// The most operations that join a scan without having asked for it.
const MAX_BYSTANDERS: i32 = 5000;
/// The most buys kept for one operation. Two are already a dispute.
const MAX_MATCHES: usize = 32;
/// Operations that fall due together wait this long for one another.
const GATHERING: Duration = Duration::from_millis(50);
/// How far the seller's clock may lag before a buy counts as older than the operation.
const CLOCK_SLACK: Duration = Duration::from_secs(300);

/// The scans of one seller, by account.
#[derive(Default)]
pub(crate) struct Scans(Mutex<HashMap<Uuid, Arc<Account>>>);

#[derive(Default)]
struct Account {
    asking: Mutex<HashSet<Uuid>>,
    scanning: tokio::sync::Mutex<()>,
}

/// One operation in a scan.
struct Seeker {
    snapshot: Snapshot,
    /// Buys with its marker.
    own: Vec<Value>,
    /// Unmarked buys with its proposal or the id that its reply named.
    named: Vec<Value>,
    lead: Option<String>,
}

impl Ledger {
    pub(crate) async fn read_back(&self, snapshot: Snapshot, place: impl Send) -> Result<(), Error> {
        let Reach::Open(peer, slot) = self.reach(&snapshot, true).await? else { return Ok(()) };
        if snapshot.op.kind != Kind::Purchase {
            return self.look_for_lead(snapshot, &peer).await;
        }
        let (key, binding) = (snapshot.key, snapshot.binding.clone());
        drop((snapshot, slot, place));
        let scans = &peer.connection.scans.0;
        let account = scans
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(binding.account_digest())
            .or_default()
            .clone();
        let asking = || account.asking.lock().unwrap_or_else(PoisonError::into_inner);
        asking().insert(key);
        let _turn = account.scanning.lock().await;
        if !asking().contains(&key) {
            return Ok(());
        }
        tokio::time::sleep(GATHERING).await;
        let askers = std::mem::take(&mut *asking());

        // Every epoch is read before the first page, so no miss can be older than the doubt that it answers.
        let mut seekers = self.seekers(&binding, askers, &peer).await?;
        if !seekers.iter().any(|seeker| seeker.wants_readback(&peer.policy)) {
            return Ok(());
        }
        let scan = scan(&peer.connection.client, binding.account(), &mut seekers);
        let outcome = self.metrics.call(&binding.seller, "readback", scan).await;
        crate::failpoint::crash("after-readback");
        if let Err(why) = &outcome {
            tracing::warn!(
                operation = binding.id,
                seller = binding.seller,
                why,
                "the readback did not reach the end"
            );
        }
        let conclusions = stream::iter(seekers).map(|seeker| self.conclude(seeker, &peer, outcome.is_ok()));
        conclusions.buffer_unordered(128).collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Those who asked, and every other purchase in doubt on the account that is still authorized.
    async fn seekers(
        &self,
        binding: &crate::rules::binding::Binding,
        mut keys: HashSet<Uuid>,
        peer: &Peer,
    ) -> Result<Vec<Seeker>, Error> {
        let in_doubt = [State::DispatchUncertain, State::TerminalResultPending, State::NeedsReview];
        keys.extend(self.store.open_purchases(binding, &in_doubt, MAX_BYSTANDERS).await?);
        let seeker = |key| async move {
            let snapshot = self
                .load(Find::Key(key), false)
                .await
                .ok()
                .filter(|it| it.binding.account() == binding.account())?;
            let own_peer = self.peer(snapshot.binding.access()).await.ok()?;
            let joins = Arc::ptr_eq(&own_peer.connection, &peer.connection) && snapshot.newer_state.is_none();
            joins.then(|| Seeker { snapshot, own: Vec::new(), named: Vec::new(), lead: None })
        };
        Ok(stream::iter(keys)
            .map(seeker)
            .buffer_unordered(256)
            .filter_map(std::future::ready)
            .collect()
            .await)
    }

    async fn conclude(&self, mut seeker: Seeker, peer: &Peer, is_whole: bool) -> Result<(), Error> {
        let wants_readback = seeker.wants_readback(&peer.policy);
        for buy in std::mem::take(&mut seeker.named) {
            if seeker.snapshot.binding.is_at(&peer.seller)
                && !self
                    .store
                    .is_bought_by_another(seeker.snapshot.key, &seeker.snapshot.binding, id_of(&buy))
                    .await?
            {
                seeker.own.push(buy);
            } else {
                seeker.lead =
                    Some(format!("media buy {:?} was named, but is not provably this write's.", id_of(&buy)));
            }
        }
        let Seeker { snapshot, mut own, lead, .. } = seeker;
        let finding = match own.is_empty() {
            false => Finding::Found(own.iter().map(|buy| id_of(buy).into()).collect()),
            true if !wants_readback => return Ok(()),
            true if is_whole => Finding::Miss { lead: lead.clone() },
            true => Finding::Failed,
        };
        let mut change =
            Change { detail: lead, ..Change::new(Input::ReadBack { epoch: snapshot.op.epoch, finding }) };
        if !own.is_empty() {
            let evidence = json!({ "media_buys": own }).to_string();
            let winner = snapshot.media_buy_id().map(String::as_str);
            let shown = own.iter().position(|buy| Some(id_of(buy)) != winner).unwrap_or(0);
            let mut buy = own.swap_remove(shown);
            Scrubber::for_message(&snapshot, Some(&peer.seller), evidence.as_bytes()).value(&mut buy);
            change.buy_status = buy["status"].as_str().filter(|status| is_plain_text(status)).map(Into::into);
            (change.result, change.evidence) =
                (Some(raw(&buy)), Some(redact::evidence(evidence.into(), &peer.seller)));
        }
        self.apply(snapshot, &peer.policy, &change).await.map(drop)
    }

    /// A media buy's history names no request, so a revision that has moved may be another writer's doing.
    async fn look_for_lead(&self, snapshot: Snapshot, peer: &Peer) -> Result<(), Error> {
        let binding = &snapshot.binding;
        if !binding.is_at(&peer.seller) {
            let miss = Change::new(Input::ReadBack { epoch: snapshot.op.epoch, finding: Finding::Failed });
            let snapshot = self.apply(snapshot, &peer.policy, &miss).await?.snapshot;
            return if snapshot.op.obstacle == Some(Reason::SellerMoved) {
                Ok(())
            } else {
                self.block(snapshot, Reason::SellerMoved, None, None).await.map(drop)
            };
        }
        let arguments = for_account(
            binding.account(),
            json!({"media_buy_ids": [binding.media_buy_id], "include_history": 10}),
        );
        let call = peer.connection.client.read("get_media_buys", arguments);
        let reply = self.metrics.call(&binding.seller, "readback", call).await.ok();
        let buys = reply.as_ref().and_then(|reply| reply.payload.as_ref()?["media_buys"].as_array());
        let buy = buys.into_iter().flatten().find(|buy| Some(id_of(buy)) == binding.media_buy_id.as_deref());
        let lead = buy.and_then(|buy| json::whole_number(&buy["revision"])).map(|revision| {
            format!("the media buy is at revision {revision}, which any writer may have caused.")
        });
        let finding = if buy.is_some() { Finding::Miss { lead: lead.clone() } } else { Finding::Failed };
        let evidence = reply.map(|reply| redact::evidence(reply.raw, &peer.seller));
        let change = Change {
            detail: lead,
            evidence,
            ..Change::new(Input::ReadBack { epoch: snapshot.op.epoch, finding })
        };
        self.apply(snapshot, &peer.policy, &change).await.map(drop)
    }
}

impl Seeker {
    /// Whether a readback is the next thing that it would do, now or later.
    fn wants_readback(&self, policy: &Policy) -> bool {
        let op = &self.snapshot.op;
        op.lease.is_none()
            && op.next_try.is_some_and(|then| {
                decide(op, &Input::Timer, policy, then).verdict == Verdict::Work(Work::ReadBack)
            })
    }

    fn consider(&mut self, buy: &Value) {
        let (snapshot, id) = (&self.snapshot, id_of(buy));
        let is_known = self.own.iter().chain(&self.named).any(|known| id_of(known) == id);
        if is_known || self.own.len() + self.named.len() >= MAX_MATCHES {
            return;
        }
        if marked_operation(&buy["context"]) == Some(snapshot.key) {
            return self.own.push(buy.clone());
        }
        let booked_at = buy["created_at"]
            .as_str()
            .or(buy["confirmed_at"].as_str())
            .and_then(|at| at.parse::<Timestamp>().ok());
        let is_new =
            snapshot.binding.adopted || booked_at.is_none_or(|at| at >= snapshot.op.created_at - CLOCK_SLACK);
        let has_proposal =
            proposal_of(buy).is_some() && proposal_of(buy) == snapshot.binding.proposal_id.as_deref();
        let was_named = snapshot.op.named_buy.as_deref() == Some(id);
        match (snapshot.is_marked_for_another(&buy["context"]), has_proposal || was_named) {
            (false, true) if is_new => self.named.push(buy.clone()),
            (_, true) => {
                self.lead = Some(format!("media buy {id:?} was named, but is not provably this write's."))
            }
            (false, false) => self.lead = Some(format!("media buy {id:?} has the same purchase order.")),
            // It shares the purchase order, and is provably another operation's.
            (true, false) => {}
        }
    }
}

/// Reads every page. An error means that some buys may not have been seen.
async fn scan(client: &Client, account: Option<&Value>, seekers: &mut [Seeker]) -> Result<(), String> {
    let mut by_clue: HashMap<String, Vec<usize>> = HashMap::new();
    for (index, Seeker { snapshot, .. }) in seekers.iter().enumerate() {
        let binding = &snapshot.binding;
        let clues = clues(
            Some(snapshot.key),
            binding.proposal_id.as_deref(),
            snapshot.op.named_buy.as_deref(),
            binding.purchase_order_ref.as_deref(),
        );
        clues.for_each(|clue| by_clue.entry(clue).or_default().push(index));
    }
    let mut pagination = json!({"max_results": 100});
    let mut cursors = HashSet::new();
    for _ in 0..MAX_PAGES {
        let arguments =
            for_account(account, json!({"status_filter": ALL_STATUSES, "pagination": pagination}));
        let page = client
            .read("get_media_buys", arguments)
            .await
            .map_err(|failure| failure.to_string())?
            .payload
            .unwrap_or_default();
        let buys = page["media_buys"].as_array().ok_or("the seller did not list its media buys")?;
        for buy in buys.iter().filter(|buy| is_plain_text(id_of(buy))) {
            let order = buy["accepted_proposal"]["commercial_terms"]["purchase_order_ref"]
                .as_str()
                .or(buy["po_number"].as_str());
            for clue in clues(marked_operation(&buy["context"]), proposal_of(buy), Some(id_of(buy)), order) {
                by_clue.get(&clue).into_iter().flatten().for_each(|index| seekers[*index].consider(buy));
            }
        }
        if page["errors"].as_array().is_some_and(|errors| !errors.is_empty()) {
            return Err("the seller listed errors beside its media buys".into());
        }
        match (page["pagination"]["has_more"].as_bool(), page["pagination"]["cursor"].as_str()) {
            (Some(false), _) | (None, None) => return Ok(()),
            (_, Some(cursor)) if cursors.insert(crate::store::short_digest(&[cursor.as_bytes()])) => {
                pagination["cursor"] = cursor.into()
            }
            _ => return Err("the seller has more media buys and no new cursor".into()),
        }
    }
    Err(format!("the list is longer than {MAX_PAGES} pages"))
}

/// The values by which an operation and a buy can be brought together.
fn clues(
    marker: Option<Uuid>,
    proposal: Option<&str>,
    buy: Option<&str>,
    order: Option<&str>,
) -> impl Iterator<Item = String> {
    let tagged = |tag: &str, value: Option<&str>| value.map(|value| format!("{tag} {value}"));
    [
        marker.map(|key| key.to_string()),
        tagged("proposal", proposal),
        tagged("buy", buy),
        tagged("order", order),
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn for_account(account: Option<&Value>, mut arguments: Value) -> Value {
    if let Some(account) = account {
        arguments["account"] = account.clone();
    }
    arguments
}

fn id_of(buy: &Value) -> &str {
    buy["media_buy_id"].as_str().unwrap_or_default()
}

fn proposal_of(buy: &Value) -> Option<&str> {
    buy["accepted_proposal_id"].as_str().or(buy["accepted_proposal"]["proposal_id"].as_str())
}
