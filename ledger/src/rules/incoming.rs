//! An input to the state machine, with everything that is stored beside its decision.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, value::RawValue};

use super::{
    ids::MediaBuyId,
    machine::{Action, Finding, Input, Resolution, Source, Word},
    media_buy::Facts,
    money::Budget,
};

/// Something that has happened to an operation, and its evidence.
pub(crate) struct Incoming {
    pub(crate) input: Input,
    /// The principal, or the signing key, behind it.
    pub(crate) actor: Option<String>,
    /// A person's note, or why a seller's word could not be taken as it was.
    pub(crate) detail: Option<String>,
    /// The status on the envelope, whatever the payload says.
    pub(crate) label: Option<&'static str>,
    /// The seller's exact bytes.
    pub(crate) evidence: Option<Bytes>,
    /// The payload to publish if it wins.
    pub(crate) result: Option<Arc<RawValue>>,
    /// What that payload says of its media buy.
    pub(crate) facts: Facts,
    /// The A2A artifacts, if they hold more than the result.
    pub(crate) artifacts: Option<Value>,
    /// The buys that a readback found, as the seller listed them.
    pub(crate) listed: Vec<Value>,
    /// A replacement for the frozen request.
    pub(crate) request: Option<Bytes>,
}

impl Incoming {
    pub(crate) fn new(input: Input) -> Self {
        Self {
            input,
            actor: None,
            detail: None,
            label: None,
            evidence: None,
            result: None,
            facts: Facts::default(),
            artifacts: None,
            listed: Vec::new(),
            request: None,
        }
    }

    /// What a principal does.
    pub(crate) fn action(principal: &str, action: Action) -> Self {
        Self { actor: Some(principal.into()), ..Self::new(Input::Acted(action)) }
    }

    pub(crate) fn source(&self) -> Source {
        match &self.input {
            Input::Observed(seen) | Input::Mismatched(seen) => seen.channel.source(),
            Input::ReadBack(_) => Source::Readback,
            Input::Acted(_) => Source::Operator,
            _ => Source::Ledger,
        }
    }

    /// How the seller listed a buy.
    pub(crate) fn listing(&self, buy: &MediaBuyId) -> Option<&Value> {
        self.listed.iter().find(|listed| listed["media_buy_id"] == buy.as_str())
    }

    /// What it shows of a buy's budget.
    pub(crate) fn budget_of(&self, buy: &str) -> Option<Budget> {
        match &self.input {
            Input::Observed(seen) | Input::Mismatched(seen) => {
                let is_about_it =
                    matches!(&seen.word, Word::Completed(it) if it.media_buy_id.as_deref() == Some(buy));
                is_about_it.then(|| self.facts.budget.clone())
            }
            _ => self.listing(&buy.into()).map(Budget::listed),
        }
    }

    /// The buys that a person or a readback names, whose owners must be known before anything is said about them.
    pub(crate) fn named_buys(&self) -> Vec<MediaBuyId> {
        match &self.input {
            Input::Acted(Action::Resolve(
                Resolution::Completed { media_buy_id: buy } | Resolution::Reviewed { stands: buy, .. },
            )) => buy.iter().cloned().collect(),
            Input::ReadBack(readback) => match &readback.finding {
                Finding::Found(buys) => buys.iter().map(|(buy, _)| buy.clone()).collect(),
                _ => Vec::new(),
            },
            _ => Vec::new(),
        }
    }
}
