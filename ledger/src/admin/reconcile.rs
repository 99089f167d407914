//! Comparing a seller's whole books with the ledger's.
//!
//! Every account is listed to its end, which finds unknown buys and budgets that differ. Then the
//! seller is asked by id about each of the ledger's buys that no list showed.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use adcp_ledger_protocol::{
    Failure,
    client::{BuyPage, BuyQuery},
    json,
};
use jiff::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Admin,
    adopt::{Adopter, Stranger},
    findings::{Adoption, Difference, Reconcile, Reconciled, UnreadAccount},
};
use crate::{
    AccessError, Authorizer, Caller, Directory, Error, Ledger, Role, Tenants,
    media_buys::asking::{Answer, Asker, id_of},
    rules::{
        ids::{OperationKey, is_plain_text, short_digest},
        matching::Listed,
        media_buy::{Facts, items},
    },
    sellers::{
        gate::{Call, Closed, Pass, Visit},
        peers::Peer,
    },
    store::{Find, media_buys::BuyRow},
};

const NO_LIST: &str = "the seller has no get_media_buys";
const ROWS_PER_PAGE: usize = 1000;
const IDS_PER_CALL: usize = 100;
/// How often a page is asked for, so that one bad moment does not cost a whole account.
const TRIES: u32 = 3;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Account references by their canonical JSON.
type Accounts = BTreeMap<Vec<u8>, Value>;

/// One tenant's reconciliation with one seller.
struct Run<'a> {
    ledger: &'a Ledger,
    caller: &'a Caller,
    request: &'a Reconcile,
    tell: &'a mut (dyn FnMut(Reconciled) + Send + Sync),
    /// Eight bytes of each listed id's digest, which is all that is kept of a buy.
    listed: HashSet<u64>,
    unread: Vec<Option<Value>>,
    /// See [`Adopter::lost_since`].
    lost_since: Option<Timestamp>,
}

impl Admin<'_> {
    /// Every tenant that the directory names, or that has staged anything and that a principal still acts for.
    pub async fn tenants(&self, directory: &Directory) -> Result<Vec<String>, Error> {
        let mut tenants = BTreeSet::from_iter(self.ledger.store.tenants().await?);
        let (principals, sellers) = (directory.principals(), directory.sellers());
        for named in principals.iter().map(|it| &it.tenants).chain(sellers.iter().map(|(tenants, _)| tenants))
        {
            if let Tenants::Named(names) = named {
                tenants.extend(names.iter().cloned());
            }
        }
        Ok(tenants.into_iter().filter(|tenant| directory.serves(tenant)).collect())
    }

    /// One comparison for each of a tenant's sellers.
    pub async fn reconciliations(
        &self,
        directory: &Directory,
        tenant: &str,
    ) -> Result<Vec<Reconcile>, Error> {
        let tenants = self.tenants(directory).await?;
        let request = |(_, seller): (_, Arc<crate::Seller>)| {
            let uses_it = |tenant: &str| {
                directory.timings(tenant, &seller.id).is_some_and(|it| Arc::ptr_eq(&it, &seller))
            };
            let is_sole_tenant = !tenants.iter().any(|other| other != tenant && uses_it(other));
            uses_it(tenant).then(|| Reconcile { is_sole_tenant, ..Reconcile::new(&seller.id) })
        };
        Ok(directory.sellers().into_iter().filter_map(request).collect())
    }

    /// Compares all of a seller's media buys with those of the caller's tenant, and tells each finding as it is made.
    ///
    /// It reads the accounts that the ledger has written to, those that the seller's configuration
    /// names or the seller lists, and the list that names no account. It is safe to stop and to repeat.
    pub async fn reconcile(
        &self,
        caller: &Caller,
        request: &Reconcile,
        mut tell: impl FnMut(Reconciled) + Send + Sync,
    ) -> Result<(), Error> {
        caller.require(if request.adopt == Adoption::Nothing { Role::Viewer } else { Role::Buyer })?;
        let (listed, unread) = Default::default();
        let mut run =
            Run { ledger: self.ledger, caller, request, tell: &mut tell, listed, unread, lost_since: None };
        let peer = match self.ledger.gate.authorize(run.visit(&[], None)).await {
            Err(error @ AccessError::UnknownSeller) => {
                return Err(Error::invalid("/seller", error.to_string()));
            }
            peer => peer?,
        };
        let accounts = run.accounts(&peer).await?;
        if self.ledger.store.is_frozen_by_restore(&caller.tenant, &request.seller).await? {
            run.lost_since = Some(run.last_own_purchase().await?);
        }
        for account in accounts.values() {
            // Such a seller gives the same list for every account, and cannot say whose a buy is.
            let takes_none = peer.connection.client.wording("get_media_buys").without.contains("account");
            if takes_none && peer.seller.accounts.is_none() {
                break;
            }
            run.list(Some(account), accounts.len()).await?;
        }
        if peer.seller.accounts.is_none() {
            run.list(None, accounts.len()).await?;
        }
        run.find_missing(&peer).await
    }
}

impl Run<'_> {
    fn visit<'a>(&'a self, accounts: &'a [Value], account: Option<&'a Value>) -> Visit<'a> {
        let (Caller { tenant, principal, .. }, seller) = (self.caller, &self.request.seller);
        Visit { tenant, principal, seller, accounts, account, call: Call::Follow }
    }

    fn adopter<'a>(&'a self, peer: &'a Peer) -> Adopter<'a> {
        Adopter {
            ledger: self.ledger,
            caller: self.caller,
            request: self.request,
            peer,
            lost_since: self.lost_since,
        }
    }

    /// Leave for one call about an account, or why there is none.
    async fn enter<T>(&self, account: Option<&Value>) -> Result<Result<Pass, Answer<T>>, Error> {
        let accounts = [account.cloned().unwrap_or_default()];
        Ok(match self.ledger.gate.enter(self.visit(&accounts, account)).await {
            Ok(pass) => Ok(pass),
            Err(Closed::Unavailable(error)) => return Err(error),
            Err(Closed::Denied(denial)) => Err(Answer::Refused(format!("not authorized: {denial}"))),
            Err(Closed::Backoff(until) | Closed::Down(_, until)) => {
                let wait = until.duration_since(self.ledger.store.db.now().await?).unsigned_abs();
                Err(Answer::Unavailable(
                    format!("the seller has asked for quiet until {until:.0}"),
                    Some(wait),
                ))
            }
        })
    }

    /// The next page of the tenant's buys at this seller.
    async fn rows_after(&self, last: Option<&BuyRow>) -> Result<Vec<BuyRow>, Error> {
        let before = last.map_or((OperationKey(Uuid::max()), ""), |row| (row.owner, &row.media_buy_id));
        let tenants = std::slice::from_ref(&self.caller.tenant);
        let filters = (Some(self.request.seller.as_str()), None);
        self.ledger.store.list_media_buys(Some(tenants), filters, before, ROWS_PER_PAGE).await
    }

    /// When the newest purchase that this ledger sent was staged. No backup that has its buy can be older.
    async fn last_own_purchase(&self) -> Result<Timestamp, Error> {
        let mut rows = self.rows_after(None).await?;
        while !rows.is_empty() {
            if let Some(row) = rows.iter().find(|row| !row.binding.adopted) {
                return Ok(self.ledger.store.load(Find::Key(row.owner), false).await?.op.created_at);
            }
            rows = self.rows_after(rows.last()).await?;
        }
        Ok(Timestamp::UNIX_EPOCH)
    }

    async fn accounts(&self, peer: &Peer) -> Result<Accounts, Error> {
        let mut ids = self.ledger.store.account_ids(&self.caller.tenant, &self.request.seller).await?;
        match &peer.seller.accounts {
            Some(configured) => ids.extend(configured.iter().cloned()),
            None => ids.extend(listed_accounts(peer).await),
        }
        let keyed = |account: Value| (json::canonical(&account), account);
        let mut accounts: Accounts = ids.into_iter().map(|id| keyed(json!({ "account_id": id }))).collect();
        // An account may also be named by its brand and operator, which only a buy's owner records.
        let mut rows = self.rows_after(None).await?;
        while !rows.is_empty() {
            let named = rows.iter().filter_map(|row| row.binding.account());
            accounts.extend(named.filter(|account| account.get("account_id").is_none()).cloned().map(keyed));
            rows = self.rows_after(rows.last()).await?;
        }
        Ok(accounts)
    }

    /// Lists one account to its end. `accounts` is how many are known.
    async fn list(&mut self, account: Option<&Value>, accounts: usize) -> Result<(), Error> {
        let (mut cursor, mut cursors) = (None::<String>, HashSet::new());
        loop {
            let (peer, page) = match self.page(account, cursor.as_deref()).await? {
                Ok(answered) => answered,
                // A seller may insist on an account, and then each has had its own list.
                Err(Answer::Refused(_)) if account.is_none() && cursor.is_none() && accounts > 0 => {
                    return Ok(());
                }
                Err(failure) => {
                    self.unread(account, failure.error().unwrap_or(NO_LIST));
                    return Ok(());
                }
            };
            if page.has_gaps || page.buys.iter().any(|buy| !is_plain_text(id_of(buy))) {
                self.unread(account, "the seller's list has errors, or buys without a usable id");
            }
            let ignores_account =
                peer.connection.client.wording("get_media_buys").without.contains("account");
            drop(page.raw);
            self.compare(&peer, account.filter(|_| !ignores_account || accounts == 1), page.buys).await?;
            cursor = page.next;
            match &cursor {
                None => return Ok(()),
                Some(next) if cursors.insert(digest(next)) => {}
                Some(_) => {
                    self.unread(account, "the seller's pages go round in a circle");
                    return Ok(());
                }
            }
        }
    }

    /// Access is decided afresh for each page.
    async fn page(
        &self,
        account: Option<&Value>,
        cursor: Option<&str>,
    ) -> Result<Result<(Peer, BuyPage), Answer<()>>, Error> {
        let mut tries = 0;
        loop {
            tries += 1;
            let failed = match self.enter(account).await? {
                Ok(pass) => {
                    let call = pass.peer.connection.client.media_buys(BuyQuery { account, ids: &[], cursor });
                    match self.ledger.metrics.call(&self.request.seller, "reconcile", pass.read(call)).await {
                        Ok(page) => return Ok(Ok((pass.peer.clone(), page))),
                        // A seller that has not answered yet is down, and every account would wait for it in turn.
                        Err(down @ (Failure::NotSent(_) | Failure::Unauthenticated(_)))
                            if cursor.is_none() =>
                        {
                            return Ok(Err(Answer::failed(down)));
                        }
                        Err(failure) => Answer::failed(failure),
                    }
                }
                Err(closed) => closed,
            };
            match failed {
                Answer::Unavailable(_, wait) if tries < TRIES && wait <= Some(LONGEST_WAIT) => {
                    tokio::time::sleep(wait.unwrap_or(Duration::from_millis(250) * tries)).await
                }
                failed => return Ok(Err(failed)),
            }
        }
    }

    async fn compare(
        &mut self,
        peer: &Peer,
        account: Option<&Value>,
        mut buys: Vec<Value>,
    ) -> Result<(), Error> {
        buys.retain(|buy| is_plain_text(id_of(buy)) && self.listed.insert(digest(id_of(buy))));
        let ids: Vec<_> = buys.iter().map(id_of).collect();
        let rows = self.ledger.store.media_buy_rows(&self.request.seller, &ids).await?;
        let (compared, endpoint, mut strangers) = (buys.len(), peer.seller.endpoint_digest(), Vec::new());
        for buy in buys {
            let Some(listed) = Listed::read(&buy) else { continue };
            self.lost_since.take_if(|_| listed.marker.is_some());
            let rows: Vec<_> = rows.iter().filter(|row| row.media_buy_id == listed.id).collect();
            if let Some(row) = rows.iter().find(|row| row.binding.tenant == self.caller.tenant) {
                self.compare_budget(peer, row, Facts::of_listing(&buy)).await?;
            } else if rows.iter().all(|row| row.endpoint != endpoint) {
                let named = buy["account"]["account_id"].as_str().map(|id| json!({ "account_id": id }));
                strangers.push(Stranger { account: account.cloned().or(named), buy, listed });
            }
        }
        for finding in self.adopter(peer).take_in(strangers).await? {
            (self.tell)(finding);
        }
        (self.tell)(Reconciled::Compared(compared));
        Ok(())
    }

    async fn compare_budget(&mut self, peer: &Peer, row: &BuyRow, listed: Facts) -> Result<(), Error> {
        if !row.watch.differs_from(&row.changes, &listed) {
            return Ok(());
        }
        let (ours, theirs) = (row.facts().budget.currency, listed.budget.currency);
        let difference = Difference {
            seller_budget: listed.budget.total,
            status: listed.status.clone(),
            note: ours
                .zip(theirs)
                .filter(|(ours, theirs)| ours != theirs)
                .map(|(_, it)| format!("the seller has it in {it}")),
            ..Difference::of_row(row)
        };
        if self.request.adopt != Adoption::All {
            (self.tell)(Reconciled::Differing(difference));
            return Ok(());
        }
        self.adopter(peer).adopt_rise(row, &listed).await?;
        // Whatever its revision, a person has said that the seller's figure stands.
        self.ledger.store.amend_media_buy(row, &Facts { revision: None, ..listed }).await?;
        (self.tell)(Reconciled::Adopted(difference));
        Ok(())
    }

    /// A list can shift between its pages, so a buy is missing only if the seller cannot find it by its id either.
    async fn find_missing(&mut self, peer: &Peer) -> Result<(), Error> {
        let mut rows = self.rows_after(None).await?;
        while !rows.is_empty() {
            let mut unlisted: Vec<_> =
                rows.iter().filter(|row| !self.listed.contains(&digest(&row.media_buy_id))).collect();
            unlisted.sort_by_cached_key(|row| row.binding.account_digest());
            let accounts = unlisted.chunk_by(|one, other| one.binding.account() == other.binding.account());
            let batches: Vec<_> = accounts.flat_map(|rows| rows.chunks(IDS_PER_CALL)).collect();
            for batch in batches {
                self.ask_by_id(peer, batch).await?;
            }
            rows = self.rows_after(rows.last()).await?;
        }
        Ok(())
    }

    async fn ask_by_id(&mut self, peer: &Peer, rows: &[&BuyRow]) -> Result<(), Error> {
        let account = rows[0].binding.account();
        if self.unread.contains(&account.cloned()) {
            return Ok(());
        }
        let answer = match self.enter(account).await? {
            Ok(pass) => {
                let (client, metrics, seller) =
                    (&pass.peer.connection.client, &self.ledger.metrics, &self.request.seller);
                let ids: Vec<_> = rows.iter().map(|row| row.media_buy_id.as_str()).collect();
                Asker { pass: &pass, client, metrics, seller, account }.list(&ids, Facts::of_listing).await
            }
            Err(closed) => closed,
        };
        for row in rows {
            match (answer.about(&row.media_buy_id), &answer) {
                (Some(listed), _) => self.compare_budget(peer, row, listed.clone()).await?,
                (None, Answer::Shown(_)) => (self.tell)(Reconciled::Missing(Difference::of_row(row))),
                (None, _) => {
                    self.unread(account, answer.error().unwrap_or("the seller did not answer for every buy"))
                }
            }
        }
        Ok(())
    }

    fn unread(&mut self, account: Option<&Value>, error: &str) {
        let (tenant, seller, account) =
            (self.caller.tenant.clone(), self.request.seller.clone(), account.cloned());
        if !self.unread.contains(&account) {
            self.unread.push(account.clone());
            (self.tell)(Reconciled::Unread(UnreadAccount { tenant, seller, account, error: error.into() }));
        }
    }
}

/// The accounts that the seller says are ours. One that will not say leaves those that the ledger knows.
async fn listed_accounts(peer: &Peer) -> Vec<String> {
    const MAX_PAGES: usize = 1000;
    let (client, mut ids, mut arguments) = (&peer.connection.client, Vec::new(), json!({}));
    if client.offers("list_accounts").await.ok().flatten() != Some(true) {
        return ids;
    }
    for _ in 0..MAX_PAGES {
        let Ok(reply) = client.answer("list_accounts", arguments).await else { break };
        let page = reply.payload.unwrap_or_default();
        let listed = items(&page["accounts"]).iter().filter_map(|account| account["account_id"].as_str());
        ids.extend(listed.filter(|id| is_plain_text(id)).map(str::to_owned));
        let cursor =
            page["pagination"]["cursor"].as_str().filter(|_| page["pagination"]["has_more"] != false);
        let Some(cursor) = cursor else { break };
        arguments = json!({"pagination": {"cursor": cursor}});
    }
    ids
}

fn digest(text: &str) -> u64 {
    short_digest(&[text.as_bytes()]).as_u64_pair().0
}
