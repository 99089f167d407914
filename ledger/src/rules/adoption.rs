//! The operation that stands for a listed buy whose request the ledger never had, or lost with a restore.

use serde_json::{Value, json};
use uuid::Version;

use super::{
    binding::{Binding, Secrets},
    ids::{Digest, MediaBuyId, NaturalKey, OperationId, OperationKey, short_digest},
    listing::proposal_of,
    machine::{Intent, Operation, State},
    matching::Listed,
    money::{Commitment, Money},
    natural_key::{self, Grounds},
    new_operation::{MARKER, is_operation_id},
    parties::Callbacks,
    request::{Frozen, Setting},
    snapshot::Snapshot,
};

/// The content digest of such an operation.
const NO_REQUEST: Digest = Digest([0; 32]);

/// What the marker on a listed buy says. An earlier release wrote neither an id nor a tenant.
pub(crate) struct Marker {
    pub(crate) id: Option<OperationId>,
    pub(crate) natural_key: Option<NaturalKey>,
    pub(crate) tenant: Option<String>,
}

impl Marker {
    pub(crate) fn of(buy: &Value) -> Self {
        let marker = &buy["context"][MARKER];
        Self {
            id: OperationId::read(&marker["id"]).filter(|id| is_operation_id(id)),
            natural_key: NaturalKey::read(&marker["natural_key"]),
            tenant: marker["tenant"].as_str().map(Into::into),
        }
    }

    /// Whether a purchase with the marker's id is the same order, staged again since the first was lost.
    pub(crate) fn is_repeated_by(&self, seller: &str, operation: &Snapshot) -> bool {
        operation.binding.seller == seller
            && operation
                .held_key()
                .is_some_and(|held| self.natural_key.as_deref().map(natural_key::fold) == Some(held))
    }
}

/// The id of an adopted buy's operation where its marker gives none that is free. Adopting twice comes to the same.
pub(crate) fn id_for(seller: &str, buy: &Listed) -> String {
    let key = buy.marker.map_or_else(|| short_digest(&[seller.as_bytes(), buy.id.as_bytes()]), |key| key.0);
    format!("adopted-{}", key.simple())
}

/// The key in a buy's marker, if it is one that the ledger could have made.
pub(crate) fn key_of(buy: &Listed) -> Option<OperationKey> {
    buy.marker.filter(|key| key.0.get_version() == Some(Version::SortRand))
}

/// Whether an operation has this buy, or is still hearing from the seller and needs nobody's help to find it.
pub(crate) fn accounts_for(operation: &Snapshot, buy: &MediaBuyId) -> bool {
    let is_under_way = !operation.op.is_settled()
        && !matches!(operation.op.shown_state(), State::Staged | State::NeedsReview);
    is_under_way || operation.media_buy_id() == Some(buy)
}

/// Whether staging `new` repeats an operation that was adopted from a list, whose request cannot be compared.
pub(super) fn is_repeat(new: &Snapshot, stored: &Snapshot) -> bool {
    stored.binding.content == NO_REQUEST
        && (&new.binding.seller, new.held_key()) == (&stored.binding.seller, stored.held_key())
}

/// A purchase for `buy` that holds the marker's natural key, or else one made of the buy's id. It is never sent.
pub(crate) fn adopt(buy: &Value, listed: &Listed, setting: Setting<'_>) -> Frozen {
    let is_newer =
        proposal_of(buy).is_some() && setting.seller.endpoint.release.tool("buy_products").is_some();
    let op = Operation::adopted(Intent::Purchase, None, Some(listed.id.clone()), setting.now);
    without_a_request(op, setting, |binding| {
        binding.tool = if is_newer { "buy_products" } else { "create_media_buy" }.into();
        binding.natural_key =
            Marker::of(buy).natural_key.unwrap_or_else(|| format!("media-buy:{}", listed.id).into());
        binding.purchase_order_ref =
            listed.terms.purchase_order.clone().filter(|order| super::ids::is_plain_text(order));
    })
}

/// The change by which the buy that `owner` made came to have `rise` more than the ledger's writes gave it.
pub(crate) fn adopt_rise(owner: &Binding, buy: &MediaBuyId, rise: Money, setting: Setting<'_>) -> Frozen {
    let mut op = Operation::adopted(Intent::Change { resumes: false, adds: false }, None, None, setting.now);
    op.commitment = Commitment::of_purchase(&json!({ "total_budget": rise }), None);
    without_a_request(op, setting, |binding| {
        binding.tool = "update_media_buy".into();
        (binding.natural_key, binding.media_buy_id) = (owner.natural_key.clone(), Some(buy.clone()));
    })
}

fn without_a_request(op: Operation, setting: Setting<'_>, describe: impl FnOnce(&mut Binding)) -> Frozen {
    let Setting { key, caller, seller, accounts, .. } = setting;
    let release = seller.endpoint.release;
    let mut binding = Binding {
        tenant: caller.tenant.clone(),
        id: setting.id.into(),
        principal: caller.principal.clone(),
        seller: seller.id.clone(),
        tool: String::new(),
        natural_key: "".into(),
        release,
        endpoint: seller.endpoint_digest(),
        transport: seller.endpoint.transport,
        content: NO_REQUEST,
        names_account: accounts.iter().any(Value::is_object),
        accounts,
        adopted: true,
        public_url: None,
        callbacks: Callbacks::None,
        purchase_order_ref: None,
        media_buy_id: None,
        stops: None,
        buys_account: None,
        packages: None,
        overwrites: Vec::new(),
        products: None,
        recovery_key: None,
        traceparent: None,
    };
    describe(&mut binding);
    let snapshot = Snapshot {
        request: None,
        ..Snapshot::new(key, binding, Secrets::new(setting.seed), op, Default::default())
    };
    Frozen { snapshot, request_key_digest: None, grounds: Grounds::Booked, recovery_key: None }
}
