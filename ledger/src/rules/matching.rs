//! Whose buy a listing shows.
//!
//! A buy is a purchase's if it has its marker; or if it is new, has no owner, and has the proposal or the id
//! that the seller named; or if it is the only new unmarked buy with the purchase's terms, and no other open
//! purchase could own it. Any other new unmarked buy without an owner could be it, unless its products say no.

use std::time::Duration;

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde_json::Value;

use super::{
    ids::{MediaBuyId, OperationKey},
    listing::{items, proposal_of, standing},
    machine::{Finding, Standing},
    media_buy::time,
    money::{Budget, decimal},
    request::marked_operation,
};

/// How far the seller's clock may lag before a buy counts as older than a purchase.
const CLOCK_SLACK: Duration = Duration::from_secs(300);
/// The same for a buy that only its terms speak for. An earlier order with those terms is no rarity.
const CLOCK_SLACK_FOR_TERMS: Duration = Duration::from_secs(2);
/// The most buys kept for one purchase. Two are already a dispute, or a doubt.
const MAX_CANDIDATES: usize = 32;

/// What an order is for, as far as a request or a listing says.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Terms {
    /// Each product with its budget, sorted.
    pub lines: Vec<(String, Option<Decimal>)>,
    /// The whole budget.
    pub total: Option<Decimal>,
    /// The start of the flight, unless it is "as soon as possible".
    pub start_time: Option<Timestamp>,
    /// Its end.
    pub end_time: Option<Timestamp>,
    /// The purchase order.
    pub purchase_order: Option<String>,
    /// The proposal.
    pub proposal: Option<String>,
}

impl Terms {
    /// What a purchase asks for.
    pub fn of_request(request: &Value) -> Self {
        let (total, proposal) =
            (Budget::requested(request).total, request["proposal_id"].as_str().map(Into::into));
        Self { total, proposal, ..Self::of(&[request]) }
    }

    fn of_listing(buy: &Value) -> Self {
        let (total, proposal) = (Budget::listed(buy).total, proposal_of(buy).map(Into::into));
        Self { total, proposal, ..Self::of(&[&buy["accepted_proposal"]["commercial_terms"], buy]) }
    }

    /// Each term from the first of `sources` that has it.
    fn of(sources: &[&Value]) -> Self {
        let first = |names: &[&str]| {
            let mut members = sources.iter().flat_map(|source| names.iter().map(move |name| &source[name]));
            members.find(|member| !member.is_null()).unwrap_or(&Value::Null)
        };
        let line = |line: &Value| Some((line["product_id"].as_str()?.to_owned(), decimal(&line["budget"])));
        let mut lines: Vec<_> = items(first(&["purchases", "packages"])).iter().filter_map(line).collect();
        lines.sort();
        Self {
            lines,
            start_time: time(first(&["start_time"])),
            end_time: time(first(&["end_time"])),
            purchase_order: first(&["purchase_order_ref", "po_number"]).as_str().map(Into::into),
            ..Self::default()
        }
    }

    /// A seller may book only part of an order, but not a product that is not in it.
    fn rules_out(&self, listed: &Self) -> bool {
        let is_asked = |product: &String| self.lines.iter().any(|(asked, _)| asked == product);
        !self.lines.is_empty() && listed.lines.iter().any(|(product, _)| !is_asked(product))
    }

    /// Whether a listing shows these products and budgets, and contradicts nothing else.
    fn are_shown_by(&self, listed: &Self) -> bool {
        fn agree<T: PartialEq>(ours: &Option<T>, theirs: &Option<T>) -> bool {
            ours.is_none() || theirs.is_none() || ours == theirs
        }
        let pairs = || self.lines.iter().zip(&listed.lines);
        let has_budgets = pairs().all(|(ours, theirs)| ours.1.is_some() && theirs.1.is_some())
            || (self.total.is_some() && self.total == listed.total);
        !self.lines.is_empty()
            && self.lines.len() == listed.lines.len()
            && pairs().all(|(ours, theirs)| ours.0 == theirs.0 && agree(&ours.1, &theirs.1))
            && has_budgets
            && agree(&self.start_time, &listed.start_time)
            && agree(&self.end_time, &listed.end_time)
            && agree(&self.purchase_order, &listed.purchase_order)
    }
}

/// One entry of a seller's list.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Listed {
    /// Its id.
    pub id: MediaBuyId,
    /// The operation whose marker it carries.
    pub marker: Option<OperationKey>,
    /// When it was made, by the seller's clock.
    pub booked_at: Option<Timestamp>,
    /// How far the seller has committed.
    pub standing: Standing,
    /// What it is for.
    pub terms: Terms,
}

impl Listed {
    /// Reads an entry that has a usable id.
    pub fn read(buy: &Value) -> Option<Self> {
        let times = [&buy["created_at"], &buy["confirmed_at"], &buy["accepted_proposal"]["accepted_at"]];
        Some(Self {
            id: MediaBuyId::read(&buy["media_buy_id"])?,
            marker: marked_operation(&buy["context"]),
            booked_at: times.into_iter().find_map(time),
            standing: standing(buy),
            terms: Terms::of_listing(buy),
        })
    }

    /// Whether it may have been made after a time by the ledger's clock.
    pub fn may_be_newer_than(&self, time: Timestamp) -> bool {
        self.booked_at
            .is_none_or(|booked| booked.duration_since(time).as_secs() >= -(CLOCK_SLACK.as_secs() as i64))
    }
}

/// A purchase that may have a buy in the list.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Purchase {
    /// The value in its marker.
    pub key: OperationKey,
    /// When it was staged. An adopted one was sent at some earlier time, under some other marker.
    pub staged_at: Option<Timestamp>,
    /// The buy that the seller has named for it.
    pub named_buy: Option<MediaBuyId>,
    /// What it asks for.
    pub terms: Terms,
}

/// What ties a buy to a purchase, from the weakest to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tie {
    /// Nothing rules it out.
    Possible,
    /// It has the purchase's terms.
    Terms,
    /// The seller named it, or it has the purchase's proposal.
    Name,
    /// It has the purchase's marker.
    Marker,
}

impl Purchase {
    /// What ties a buy to it, if anything does.
    pub fn tie(&self, buy: &Listed) -> Option<Tie> {
        let is_newer = |slack: Duration| {
            buy.booked_at.zip(self.staged_at).map(|(booked, staged)| booked >= staged - slack)
        };
        let has_proposal = self.terms.proposal.is_some() && self.terms.proposal == buy.terms.proposal;
        let is_named = has_proposal || self.named_buy.as_ref() == Some(&buy.id);
        match buy.marker {
            Some(marker) if marker == self.key => Some(Tie::Marker),
            _ if self.staged_at.is_none() => is_named.then_some(Tie::Name),
            Some(_) => None,
            None if is_newer(CLOCK_SLACK) == Some(false) => is_named.then_some(Tie::Possible),
            None if is_named => Some(Tie::Name),
            None if self.terms.rules_out(&buy.terms) => None,
            // Without a date, only the same end of flight makes an older order unlikely.
            None if self.terms.are_shown_by(&buy.terms)
                && is_newer(CLOCK_SLACK_FOR_TERMS).unwrap_or(buy.terms.end_time.is_some()) =>
            {
                Some(Tie::Terms)
            }
            None => Some(Tie::Possible),
        }
    }

    fn could_own(&self, buy: &Listed) -> bool {
        self.tie(buy).is_some_and(|tie| tie >= Tie::Terms || self.terms.are_shown_by(&buy.terms))
    }
}

/// One purchase's search of a list, which is shown to it a buy at a time.
#[derive(Debug, Clone)]
pub struct Search {
    purchase: Purchase,
    candidates: Vec<(Tie, Listed)>,
    has_overflowed: bool,
}

impl Search {
    /// A search that has seen nothing.
    pub fn new(purchase: Purchase) -> Self {
        Self { purchase, candidates: Vec::new(), has_overflowed: false }
    }

    /// Returns how the buy is tied to the purchase, if it is kept. Leave out unmarked buys that have an owner.
    pub fn consider(&mut self, buy: &Listed) -> Option<Tie> {
        let tie = self.purchase.tie(buy)?;
        if self.candidates.iter().any(|(_, kept)| kept.id == buy.id) {
            return None;
        }
        if self.candidates.iter().filter(|(kept, _)| *kept == tie).count() == MAX_CANDIDATES {
            self.has_overflowed = true;
            return None;
        }
        self.candidates.push((tie, buy.clone()));
        Some(tie)
    }

    /// Whether a buy could concern the purchase at all.
    pub fn is_tied_to(&self, buy: &Listed) -> bool {
        self.purchase.tie(buy).is_some()
    }

    /// The buys that it has kept.
    pub fn candidates(&self) -> impl Iterator<Item = (Tie, &MediaBuyId)> {
        self.candidates.iter().map(|(tie, buy)| (*tie, &buy.id))
    }

    /// What the search has found.
    pub fn conclude(&self, scan: &Scan<'_>) -> Finding {
        let is_free = |(tie, buy): &&(Tie, Listed)| *tie == Tie::Marker || !(scan.is_owned)(&buy.id);
        let tied =
            |wanted: Tie| self.candidates.iter().filter(is_free).filter(move |(tie, _)| *tie == wanted);
        let found = |(_, buy): &(Tie, Listed)| (buy.id.clone(), buy.standing);
        // At another address, an id or a proposal may name anything.
        let mut sure: Vec<_> =
            tied(Tie::Marker).chain(tied(Tie::Name).filter(|_| !scan.has_moved)).map(found).collect();
        let is_whole = scan.is_whole && !scan.has_moved;
        if let ([], [only], Some(rivals)) =
            (&sure[..], &tied(Tie::Terms).collect::<Vec<_>>()[..], scan.open_purchases)
            && is_whole
            && self.purchase.named_buy.is_none()
            && !rivals.iter().any(|rival| rival.key != self.purchase.key && rival.could_own(&only.1))
        {
            sure.push(found(only));
        }
        match self.candidates.iter().filter(is_free).max_by_key(|(tie, _)| *tie) {
            _ if !sure.is_empty() => Finding::Found(sure),
            Some((_, buy)) => Finding::Lead(format!("media buy {:?} could be this write's.", buy.id)),
            None if is_whole && !self.has_overflowed => Finding::Nothing,
            None => Finding::Failed,
        }
    }
}

/// What a look has shown a purchase that is yet to be sent, given what it found of the refused ones that it replaces.
pub fn of_replacement<'a>(own: Finding, replaced: impl IntoIterator<Item = &'a Finding>) -> Finding {
    let is_doubt = |finding: &&Finding| matches!(finding, Finding::Lead(_) | Finding::Failed);
    match replaced.into_iter().find(is_doubt) {
        Some(Finding::Lead(lead)) => Finding::Lead(format!("for the refused purchase, {lead}")),
        Some(_) => Finding::Failed,
        None => own,
    }
}

/// What is known once a list has been read.
pub struct Scan<'a> {
    /// Whether every page was read.
    pub is_whole: bool,
    /// Whether it was read at another address than the purchase was sent to.
    pub has_moved: bool,
    /// Every open purchase at the seller that may have been sent, unless there are too many to read.
    pub open_purchases: Option<&'a [Purchase]>,
    /// Whether a buy belongs to another operation. Owners are read after the open purchases, so that one
    /// that settles meanwhile is among one or the other.
    pub is_owned: &'a dyn Fn(&MediaBuyId) -> bool,
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use uuid::Uuid;

    use super::*;

    fn purchase(number: u128) -> Purchase {
        let request =
            json!({"packages": [{"product_id": "a", "budget": 100}], "end_time": "2027-03-01T00:00:00Z"});
        let (key, staged_at) = (OperationKey(Uuid::from_u128(number)), "2027-01-04T12:00:00Z".parse().ok());
        Purchase { key, staged_at, named_buy: None, terms: Terms::of_request(&request) }
    }

    fn buy(id: &str, changes: Value) -> Listed {
        let mut buy = json!({"media_buy_id": id, "status": "active", "created_at": "2027-01-04T12:00:01Z",
                             "packages": [{"product_id": "a", "budget": 100.0}]});
        buy.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Listed::read(&buy).unwrap()
    }

    fn marked(id: &str, number: u128) -> Listed {
        buy(id, json!({"context": {"adcp_ledger": {"operation": Uuid::from_u128(number)}}}))
    }

    fn search(buys: &[Listed], edit: impl FnOnce(&mut Scan<'_>), rivals: &[Purchase]) -> String {
        let mut search = Search::new(purchase(1));
        buys.iter().for_each(|buy| _ = search.consider(buy));
        let is_owned = |id: &MediaBuyId| id.starts_with("owned");
        let mut scan =
            Scan { is_whole: true, has_moved: false, open_purchases: Some(rivals), is_owned: &is_owned };
        edit(&mut scan);
        match search.conclude(&scan) {
            Finding::Found(buys) => buys.iter().map(|(id, _)| id.as_str()).collect::<Vec<_>>().join(" "),
            Finding::Lead(_) => "lead".into(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn an_unmarked_buy_is_taken_only_if_nothing_else_could_be_the_purchase_or_its_owner() {
        let (twin, alone) = (buy("twin", json!({})), |buys: &[Listed]| search(buys, |_| (), &[purchase(1)]));
        assert_eq!(alone(&[twin.clone(), buy("owned", json!({})), marked("other", 2)]), "twin");
        assert_eq!(alone(&[twin.clone(), buy("second", json!({}))]), "lead");
        assert_eq!(search(std::slice::from_ref(&twin), |_| (), &[purchase(2)]), "lead");
        assert_eq!(search(std::slice::from_ref(&twin), |scan| scan.open_purchases = None, &[]), "lead");
        assert_eq!(search(&[twin], |scan| scan.is_whole = false, &[]), "lead");
    }

    #[test]
    fn only_age_products_an_owner_or_another_marker_rule_a_buy_out() {
        for (changes, expected) in [
            (json!({"created_at": "2027-01-04T11:00:00Z"}), "Nothing"),
            (json!({"packages": [{"product_id": "b"}]}), "Nothing"),
            (json!({"created_at": "2027-01-04T11:59:00Z"}), "lead"),
            (json!({"created_at": null}), "lead"),
            (json!({"created_at": null, "end_time": "2027-03-01T00:00:00Z"}), "x"),
            (json!({"packages": [{"product_id": "a", "budget": 90}]}), "lead"),
            (json!({"packages": []}), "lead"),
            (json!({"end_time": "2027-04-01T00:00:00Z"}), "lead"),
        ] {
            assert_eq!(search(&[buy("x", changes.clone())], |_| (), &[]), expected, "{changes}");
        }
    }

    #[test]
    fn at_another_address_only_a_marker_counts_and_a_miss_means_nothing() {
        let moved = |buys: &[Listed]| search(buys, |scan| scan.has_moved = true, &[]);
        assert_eq!(moved(&[marked("first", 1), marked("second", 1)]), "first second");
        assert_eq!(moved(&[buy("twin", json!({}))]), "lead");
        assert_eq!(moved(&[]), "Failed");
    }
}
