//! Natural keys: which spellings are one key, and which purchase holds it.

use icu_properties::{CodePointSetData, props::DefaultIgnorableCodePoint};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::{
    ids::{MediaBuyId, OperationId},
    machine::State,
};

/// A key as it is stored and shown.
pub fn normal(natural_key: &str) -> String {
    natural_key.trim().nfc().collect()
}

/// A key as it is compared. Spellings that a person could take for one another must not buy twice, so
/// letter case, invisible characters and the width of a gap make no difference.
pub fn fold(text: &str) -> String {
    if text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return text.to_ascii_lowercase();
    }
    let invisible = CodePointSetData::new::<DefaultIgnorableCodePoint>();
    let visible: String = text.chars().filter(|letter| !invisible.contains(*letter)).nfd().collect();
    visible.split_whitespace().collect::<Vec<_>>().join(" ").to_uppercase().to_lowercase().nfc().collect()
}

/// A purchase's place among those staged under its key. No two have the same, so of two that race, one sees the other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyPlace {
    /// It counts from 0.
    pub number: i32,
    /// The place of the purchase that passed the key on to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<i32>,
}

/// Another purchase under the same key.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Holder {
    /// Its id.
    pub id: OperationId,
    /// Its place under the key.
    pub place: i32,
    /// Its state, as users see it.
    pub state: State,
    /// Its buy, if one is known.
    pub media_buy_id: Option<MediaBuyId>,
    /// How it holds the key.
    pub grip: Grip,
    /// When it was refused, if the seller may have booked it all the same.
    pub doubtfully_refused_at: Option<Timestamp>,
}

/// How a purchase holds its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Grip {
    /// It is open or disputed, so nobody knows what it has bought.
    Undecided,
    /// It has a buy.
    Bought,
    /// It has a buy, which the seller has since shown as canceled.
    BoughtAndCanceled,
    /// It reached the seller and bought nothing, as far as the seller has said.
    Refused,
    /// It never reached the seller.
    Unsent,
}

/// On what grounds a new purchase asks for a key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum Grounds {
    /// That the key is free.
    #[default]
    Free,
    /// That the key is free, or its buy has been canceled.
    FreeOrCanceled,
    /// That this purchase has the key, and passes it on.
    After(OperationId),
    /// That the seller's books show a buy under the key. Nothing can refuse that.
    Booked,
}

/// Why a purchase cannot have its key.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum KeyRefusal {
    /// This purchase holds it.
    Held(Holder),
    /// It names a purchase to come after, and none holds the key.
    NothingToFollow,
}

/// The place of a new purchase among all the others under its key.
pub fn admit(others: &[Holder], grounds: &Grounds) -> Result<KeyPlace, KeyRefusal> {
    let number = others.iter().map(|other| other.place + 1).max().unwrap_or(0);
    let after = match (holder(others, None), grounds) {
        (_, Grounds::Booked) | (None, Grounds::Free | Grounds::FreeOrCanceled) => None,
        (None, Grounds::After(_)) => return Err(KeyRefusal::NothingToFollow),
        (Some(holder), Grounds::After(id)) if holder.id == *id && holder.grip != Grip::Undecided => {
            Some(holder.place)
        }
        (Some(holder), Grounds::FreeOrCanceled) if holder.grip == Grip::BoughtAndCanceled => {
            Some(holder.place)
        }
        (Some(holder), _) => return Err(KeyRefusal::Held(holder.clone())),
    };
    Ok(KeyPlace { number, after })
}

/// Whoever stands in the way of a purchase to which the key was passed at place `after`.
pub fn holder(others: &[Holder], after: Option<i32>) -> Option<&Holder> {
    let has_buy = |other: &&Holder| matches!(other.grip, Grip::Bought | Grip::BoughtAndCanceled);
    let bought = others.iter().filter(has_buy).filter(|other| Some(other.place) > after);
    others.iter().find(|other| other.grip == Grip::Undecided).or(bought.max_by_key(|other| other.place))
}

/// The refused purchases that a new one replaces. Some sellers refuse after they have booked, so these are read back first.
pub fn replaced(others: &[Holder], place: KeyPlace) -> impl Iterator<Item = &Holder> {
    others.iter().filter(move |other| other.grip == Grip::Refused && Some(other.place) > place.after)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(grips: &[Grip]) -> Vec<Holder> {
        let holder = |(place, grip): (i32, &Grip)| Holder {
            id: format!("op-{place}").into(),
            place,
            state: State::Completed,
            media_buy_id: None,
            grip: *grip,
            doubtfully_refused_at: None,
        };
        (0..).zip(grips).map(holder).collect()
    }

    #[test]
    fn only_the_last_buy_passes_a_key_on_and_only_when_nothing_is_undecided() {
        use Grip::*;
        let admitted = |grips: &[Grip], grounds: Grounds| match admit(&chain(grips), &grounds) {
            Ok(place) => format!("{} after {:?}", place.number, place.after),
            Err(KeyRefusal::Held(holder)) => format!("held by {}", holder.id),
            Err(KeyRefusal::NothingToFollow) => "nothing to follow".into(),
        };
        let after = |id: &str| Grounds::After(id.into());
        assert_eq!(admitted(&[Refused, Unsent], Grounds::Free), "2 after None");
        assert_eq!(admitted(&[Refused], after("op-0")), "nothing to follow");
        assert_eq!(admitted(&[Bought, Refused], Grounds::Free), "held by op-0");
        assert_eq!(admitted(&[Bought, Refused], after("op-0")), "2 after Some(0)");
        assert_eq!(admitted(&[Bought, Bought], after("op-0")), "held by op-1");
        assert_eq!(admitted(&[Undecided, Bought], after("op-1")), "held by op-0");
        assert_eq!(admitted(&[BoughtAndCanceled], Grounds::Free), "held by op-0");
        assert_eq!(admitted(&[BoughtAndCanceled], Grounds::FreeOrCanceled), "1 after Some(0)");
        assert_eq!(admitted(&[Undecided], Grounds::Booked), "1 after None");
    }

    #[test]
    fn spellings_that_look_alike_are_one_key() {
        for other in
            ["\u{feff}order-1", "order\u{200b}-1", "order-1\u{200e}", "Order-1", "\u{200b} or\u{ad}der-1"]
        {
            assert_eq!(fold(other), "order-1", "{other:?}");
        }
        assert_eq!(fold("Stra\u{df}e\u{a0} e\u{200d}\u{301}"), fold("STRASSE \u{c9}"));
        assert_ne!(fold("order 1"), fold("order1"));
    }
}
