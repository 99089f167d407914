//! Impairment notices. A seller posts them to a purchase's callback URL for as long as the buy runs.

use serde_json::{Value, json};

use super::callbacks::Receipt;
use crate::{
    Error,
    events::render::CloudEvent,
    ledger::Ledger,
    rules::{
        ids::MediaBuyId,
        media_buy::{Facts, known_health},
        parties::Seller,
        redact::{self, Scrubber},
        snapshot::Snapshot,
    },
    store::{ReplayKey, Topic},
};

const KIND: &str = "adcp.media_buy.impairment";

/// The notice in a callback's body, which has it as its result or is nothing else.
pub(super) fn in_body(body: &Value) -> Option<&Value> {
    let is_notice = |it: &&Value| it["notification_type"] == "impairment";
    let outer = Some(body).filter(is_notice);
    let inner = Some(&body["result"]).filter(|it| is_notice(it) || (outer.is_some() && it.is_object()));
    inner.or(outer)
}

impl Ledger {
    /// Publishes an authentic notice about a purchase's buy, once for each `key`, and has the watch look at the buy.
    pub(super) async fn take_notice(
        &self,
        purchase: &Snapshot,
        seller: &Seller,
        (notice, raw): (&Value, &[u8]),
        key: ReplayKey,
    ) -> Result<Receipt, Error> {
        let binding = &purchase.binding;
        let id = MediaBuyId::read(&notice["media_buy_id"]).or(purchase.media_buy_id().cloned());
        let rows = self.store.media_buy_rows(&binding.seller, id.as_deref().as_slice()).await?;
        let Some(row) = rows.iter().find(|row| row.owner == purchase.key) else {
            return Ok(Receipt::Conflict);
        };

        let mut impairment = notice["impairment"].clone();
        redact::by_name(&mut impairment);
        Scrubber::for_message(purchase, Some(seller), raw).value(&mut impairment);
        let facts = Facts { health: known_health(&notice["health"]), ..Facts::default() };
        let (tenant, subject) = (&binding.tenant, row.media_buy_id.as_str());
        let data = json!({
            "tenant": tenant, "seller": binding.seller, "media_buy_id": subject, "operation_id": binding.id,
            "health": facts.health, "impairment": impairment,
        });
        let id = format!("{tenant}/{}/media_buy.impairment/{}", binding.id, key.id.simple());
        let (version, time) = (row.version, self.store.db.now().await?);
        let event =
            CloudEvent { id: &id, kind: KIND, tenant, subject, version, time, traceparent: None, data };
        if self.store.record_notice(row, &facts, &event.seal(&self.store.vault), key).await? {
            self.store.replay_key_counts.add(&[key]);
            self.metrics.event("media_buy.impairment");
            self.store.notifier.notify(Topic::Events);
        }
        Ok(Receipt::Stored)
    }
}
