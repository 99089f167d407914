//! One pass over an account's media buys, which keeps only what concerns the purchases that are looked for.

use std::collections::{HashMap, HashSet};

use adcp_ledger_protocol::{Failure, client::BuyQuery};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::readback::finding_of;
use crate::{
    Error,
    ledger::Ledger,
    rules::{
        binding::Binding,
        ids::{MediaBuyId, OperationKey, short_digest},
        incoming::Incoming,
        machine::{Around, Finding, Input, Intent, Policy, Readback, State, Verdict, Work, decide},
        matching::{self, Listed, Purchase, Scan, Search, Terms, Tie},
        redact::{self, Scrubber},
        snapshot::Snapshot,
    },
    sellers::{
        gate::{Call, Closed, Visit},
        peers::Peer,
    },
    store::Find,
};

const MAX_PAGES: usize = 20_000;
/// With more open purchases than this at one seller, no unmarked buy is taken for one of them.
const MAX_RIVALS: usize = 5000;

/// One purchase in a scan.
pub(super) struct Seeker {
    pub(super) snapshot: Snapshot,
    /// Whether a readback is the next thing that it would do, now or later.
    pub(super) is_asking: bool,
    /// The refused purchases that it replaces, if it has yet to be sent.
    pub(super) replaces: Vec<OperationKey>,
    search: Search,
    /// The buys that may turn out to be its own, as they were listed.
    listed: Vec<Value>,
}

type Owners = HashMap<MediaBuyId, OperationKey>;

fn purchase(snapshot: &Snapshot) -> Purchase {
    Purchase {
        key: snapshot.key,
        staged_at: (!snapshot.binding.adopted).then_some(snapshot.op.created_at),
        named_buy: snapshot.op.open().and_then(|open| open.named_buy.clone()),
        terms: Terms::of_request(&snapshot.parsed_request()),
    }
}

impl Seeker {
    pub(super) fn new(snapshot: Snapshot, policy: &Policy) -> Self {
        let op = &snapshot.op;
        let would_ask = |then| {
            decide(op, &Around::default(), &Input::Timer, policy, then).verdict
                == Verdict::Work(Work::ReadBack)
        };
        Self {
            is_asking: op.lease().is_none() && op.agenda.next_try.is_some_and(would_ask),
            search: Search::new(purchase(&snapshot)),
            replaces: Vec::new(),
            listed: Vec::new(),
            snapshot: Snapshot { request: None, ..snapshot },
        }
    }

    fn consider(&mut self, listed: &Listed, buy: &Value) {
        if self.snapshot.op.state() != State::Staged && self.search.consider(listed) >= Some(Tie::Terms) {
            self.listed.push(buy.clone());
        }
    }
}

impl Ledger {
    /// Reads the buys with these ids, or with none all of the account's, and tells each seeker what was found.
    pub(super) async fn scan(
        &self,
        binding: &Binding,
        peer: &Peer,
        ids: &[&str],
        mut seekers: Vec<Seeker>,
    ) -> Result<(), Error> {
        let began_at = self.store.db.now().await?;
        let pages = self.read_pages(binding, peer, ids, &mut seekers);
        let failure = self.metrics.call(&binding.seller, "readback", pages).await?.err();
        crate::failpoint::crash("after-readback");

        let ties = || seekers.iter().flat_map(|seeker| seeker.search.candidates());
        let open_purchases = match ties().any(|(tie, _)| tie == Tie::Terms) {
            true => self.open_purchases(&binding.tenant, peer).await?,
            false => None,
        };
        let unmarked: HashSet<_> =
            ties().filter(|(tie, _)| *tie != Tie::Marker).map(|(_, id)| id.as_str()).collect();
        let owners = self.owners(binding, peer, &Vec::from_iter(unmarked)).await?;

        let finding = |seeker: &Seeker| {
            seeker.search.conclude(&Scan {
                is_whole: failure.is_none() && ids.is_empty(),
                has_moved: !seeker.snapshot.binding.is_at(&peer.seller),
                open_purchases: open_purchases.as_deref(),
                is_owned: &|buy| owners.get(buy).is_some_and(|owner| *owner != seeker.snapshot.key),
            })
        };
        // A purchase that was refused hears first, so that its dispute is there when its replacement may go.
        let (settled, open): (Vec<_>, Vec<_>) =
            seekers.into_iter().partition(|it| it.snapshot.op.is_settled());
        let of_settled: HashMap<_, _> = settled.iter().map(|it| (it.snapshot.key, finding(it))).collect();
        for seekers in [settled, open] {
            let conclude = async |seeker: Seeker| {
                let replaced = seeker.replaces.iter().filter_map(|key| of_settled.get(key));
                let finding = matching::of_replacement(finding(&seeker), replaced);
                self.tell(seeker, peer, finding, failure.as_ref(), began_at).await
            };
            let told: Vec<_> = stream::iter(seekers).map(conclude).buffer_unordered(128).collect().await;
            told.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    /// A failure means that some buys may not have been seen.
    async fn read_pages(
        &self,
        binding: &Binding,
        peer: &Peer,
        ids: &[&str],
        seekers: &mut [Seeker],
    ) -> Result<Result<(), Failure>, Error> {
        let refused = |detail: &str| Failure::Refused { detail: detail.into(), error: None };
        let by_marker: HashMap<_, _> =
            seekers.iter().enumerate().map(|(index, it)| (it.snapshot.key, index)).collect();
        let adopted: Vec<_> =
            (0..seekers.len()).filter(|index| seekers[*index].snapshot.binding.adopted).collect();
        let (mut cursor, mut cursors, mut has_gaps) = (None::<String>, HashSet::new(), false);
        for _ in 0..MAX_PAGES {
            let pass = match self.gate.enter(Visit::of(binding, Call::Follow)).await {
                Ok(pass) => pass,
                Err(Closed::Unavailable(error)) => return Err(error),
                Err(_) => return Ok(Err(refused("the seller may not be called just now"))),
            };
            let query = BuyQuery { account: binding.account(), ids, cursor: cursor.as_deref() };
            let page = match pass.read(peer.connection.client.media_buys(query)).await {
                Ok(page) => page,
                Err(failure) => return Ok(Err(failure)),
            };
            drop(pass);
            let buys: Vec<_> = page.buys.iter().filter_map(|buy| Some((Listed::read(buy)?, buy))).collect();
            has_gaps |= page.has_gaps || buys.len() < page.buys.len();
            let (marked, mut unmarked): (Vec<_>, Vec<_>) =
                buys.iter().partition(|(listed, _)| listed.marker.is_some());
            for (listed, buy) in marked {
                let own = listed.marker.and_then(|marker| by_marker.get(&marker));
                own.into_iter().chain(&adopted).for_each(|index| seekers[*index].consider(listed, buy));
            }
            unmarked.retain(|(listed, _)| seekers.iter().any(|seeker| seeker.search.is_tied_to(listed)));
            let ids: Vec<_> = unmarked.iter().map(|(listed, _)| listed.id.as_str()).collect();
            let owners = self.owners(binding, peer, &ids).await?;
            for (listed, buy) in unmarked {
                let may_own =
                    |seeker: &&mut Seeker| owners.get(&listed.id).is_none_or(|it| *it == seeker.snapshot.key);
                seekers.iter_mut().filter(may_own).for_each(|seeker| seeker.consider(listed, buy));
            }
            cursor = match page.next {
                None if has_gaps => {
                    return Ok(Err(refused("the seller's list may have left out some media buys")));
                }
                None => return Ok(Ok(())),
                Some(next) if cursors.insert(short_digest(&[next.as_bytes()])) => Some(next),
                Some(_) => return Ok(Err(refused("the seller has more media buys and no new cursor"))),
            };
        }
        Ok(Err(refused(&format!("the list is longer than {MAX_PAGES} pages"))))
    }

    /// The owners of those of these buys that have one.
    async fn owners(&self, binding: &Binding, peer: &Peer, ids: &[&str]) -> Result<Owners, Error> {
        if ids.is_empty() {
            return Ok(Owners::new());
        }
        let rows = self.store.media_buy_owners(&binding.seller, ids).await?.into_iter();
        let ours =
            rows.filter(|row| row.tenant == binding.tenant || peer.seller.shares_books_with(row.endpoint));
        Ok(ours.map(|row| (row.media_buy_id, row.owner)).collect())
    }

    /// Every open purchase at the seller that may have been sent, on any account: some sellers list them all together.
    pub(crate) async fn open_purchases(
        &self,
        tenant: &str,
        peer: &Peer,
    ) -> Result<Option<Vec<Purchase>>, Error> {
        let only = (!peer.seller.is_shared).then_some(tenant);
        let keys = self.store.sent_purchases(only, &peer.seller.id, MAX_RIVALS + 1).await?;
        if keys.len() > MAX_RIVALS {
            return Ok(None);
        }
        let read = async |key| {
            let snapshot = self.store.load_to_consult(Find::Key(key), tenant).await?;
            Ok((snapshot.op.intent == Intent::Purchase).then(|| purchase(&snapshot)))
        };
        let all: Vec<Result<_, Error>> = stream::iter(keys).map(read).buffer_unordered(64).collect().await;
        all.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>().map(Some)
    }

    async fn tell(
        &self,
        Seeker { snapshot, is_asking, mut listed, .. }: Seeker,
        peer: &Peer,
        finding: Finding,
        failure: Option<&Failure>,
        began_at: Timestamp,
    ) -> Result<(), Error> {
        let (finding, detail) = match (finding, failure) {
            (Finding::Found(buys), _) => {
                listed.retain(|listed| buys.iter().any(|(id, _)| listed["media_buy_id"] == id.as_str()));
                (Finding::Found(buys), None)
            }
            _ if !is_asking => return Ok(()),
            (Finding::Failed, Some(failure)) => {
                (finding_of(failure), Some(snapshot.describe(&peer.seller, failure)))
            }
            (Finding::Failed, None) => {
                (Finding::Failed, Some("the seller's list does not settle the question".into()))
            }
            (Finding::Lead(lead), _) => (Finding::Lead(lead.clone()), Some(lead)),
            (finding, _) => (finding, None),
        };
        let evidence = (!listed.is_empty()).then(|| json!({ "media_buys": listed }).to_string());
        if let Some(evidence) = &evidence {
            let scrubber = Scrubber::for_message(&snapshot, Some(&peer.seller), evidence.as_bytes());
            listed.iter_mut().for_each(|buy| scrubber.value(buy));
        }
        let readback = Readback { epoch: snapshot.op.agenda.epoch, began_at, finding };
        let incoming = Incoming {
            detail,
            listed,
            evidence: evidence.map(|evidence| redact::evidence(evidence.into(), &peer.seller)),
            ..Incoming::new(Input::ReadBack(readback))
        };
        self.commit(snapshot, &incoming, (&peer.seller).into()).await.map(drop)
    }
}
