//! The levers that a test pulls, in Rust or by `POST /_control`.

use std::sync::Arc;

use adcp_ledger_protocol::Release;
use axum::{
    Json,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Behaviour, Callback, Outcome, SellerError, Shared,
    book::{Answer, BUY, Book, Buy, Delivered, Order, TASK},
    identity::{bearer, unauthorized},
};
use crate::{lock, samples};

const STATUSES: [&str; 7] =
    ["pending_creatives", "pending_start", "active", "paused", "completed", "rejected", "canceled"];

const MAX_BUYS_AT_ONCE: usize = 1_000_000;

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case", deny_unknown_fields)]
enum Command {
    Finish {
        order_ref: String,
        outcome: Outcome,
        #[serde(default)]
        silently: bool,
    },
    CallBack {
        order_ref: String,
    },
    SetStatus {
        media_buy_id: String,
        status: String,
    },
    SetDelivery {
        media_buy_id: String,
        spend: f64,
        impressions: u64,
    },
    AgeDelivery {
        media_buy_id: String,
    },
    FinalizeDelivery {
        media_buy_id: String,
    },
    Impair {
        media_buy_id: String,
    },
    SetBehaviour {
        behaviour: Behaviour,
    },
    StartOutage {
        status: u16,
        retry_after: Option<u32>,
    },
    EndOutage,
    AddBuys {
        count: usize,
        account_id: Option<String>,
    },
    ForgetSessions,
    ForgetKeys,
    HoldReplies,
    ReleaseReplies,
    HoldCallbacks,
    ReleaseCallbacks,
    RotateKey,
    RevokeKey {
        key_id: String,
    },
}

pub(super) async fn post(State(seller): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    if !bearer(&headers).is_some_and(|token| seller.is_token(token)) {
        return unauthorized();
    }
    match obey(&seller, &body).await {
        Ok(answer) => Json(answer).into_response(),
        Err(error) => (StatusCode::BAD_REQUEST, Json(json!({"error": error.to_string()}))).into_response(),
    }
}

async fn obey(seller: &Arc<Shared>, body: &[u8]) -> Result<Value, SellerError> {
    match serde_json::from_slice(body).map_err(|cause| SellerError::Invalid(cause.to_string()))? {
        Command::Finish { order_ref, outcome, silently } => seller.finish(&order_ref, outcome, !silently)?,
        Command::CallBack { order_ref } => {
            let callback = seller.book().present_callback(&order_ref)?;
            return Ok(json!({"status": seller.send(&callback).await?}));
        }
        Command::SetStatus { media_buy_id, status } => seller.book().set_status(&media_buy_id, &status)?,
        Command::SetDelivery { media_buy_id, spend, impressions } => {
            seller.book().set_delivery(&media_buy_id, spend, impressions)?;
        }
        Command::AgeDelivery { media_buy_id } => seller.book().age_delivery(&media_buy_id)?,
        Command::FinalizeDelivery { media_buy_id } => seller.book().buy(&media_buy_id)?.finalized = true,
        Command::Impair { media_buy_id } => {
            let notice = seller.book().impair(&media_buy_id)?;
            return Ok(json!({"status": seller.send(&notice).await?}));
        }
        Command::SetBehaviour { behaviour } => seller.book().behaviour = Some(behaviour),
        Command::StartOutage { status, retry_after } => seller.book().start_outage(status, retry_after)?,
        Command::EndOutage => seller.book().outage = None,
        Command::AddBuys { count, .. } if count > MAX_BUYS_AT_ONCE => {
            return Err(SellerError::Invalid(format!("`count` is at most {MAX_BUYS_AT_ONCE}")));
        }
        Command::AddBuys { count, account_id } => {
            seller.book().add_buys(account_id.as_deref().unwrap_or(samples::ACCOUNT), count);
        }
        Command::ForgetSessions => seller.book().sessions.clear(),
        Command::ForgetKeys => seller.book().forget_keys(),
        Command::HoldReplies => seller.replies.set(true),
        Command::ReleaseReplies => seller.replies.set(false),
        Command::HoldCallbacks => seller.callbacks.set(true),
        Command::ReleaseCallbacks => seller.callbacks.set(false),
        Command::RotateKey => return Ok(json!({"key_id": lock(&seller.identity).rotate()})),
        Command::RevokeKey { key_id } => seller.revoke_key(&key_id),
    }
    Ok(json!({}))
}

impl Shared {
    pub(super) fn finish(
        self: &Arc<Self>,
        order_ref: &str,
        outcome: Outcome,
        tell: bool,
    ) -> Result<(), SellerError> {
        let book = &mut *self.book();
        let mut tasks = book.latest(order_ref)?.tasks.iter().copied();
        let task = tasks.rfind(|task| !book.tasks[*task].status().is_terminal());
        let task = task.ok_or_else(|| lacks(order_ref, "open task"))?;
        let request = book.unpack(&book.tasks[task].write.request);
        book.advance(task, outcome, &request);
        let callbacks = [book.task_callback(task, &request), book.push(task, &self.options)];
        for callback in callbacks.into_iter().flatten().filter(|_| tell) {
            let seller = self.clone();
            self.spawn(async move { seller.deliver(callback).await });
        }
        Ok(())
    }
}

impl Book {
    /// The newest order under a reference.
    pub(super) fn latest(&self, order_ref: &str) -> Result<&Order, SellerError> {
        let order = self.references.get(order_ref).and_then(|reference| reference.orders.last());
        Ok(&self.orders[*order.ok_or_else(|| lacks(order_ref, "write"))?])
    }

    /// An order that was answered inline has no task, so its callback names one that cannot be polled.
    pub(super) fn present_callback(&self, order_ref: &str) -> Result<Callback, SellerError> {
        let order = self.latest(order_ref)?;
        let (write, answer) = order.last.as_ref().ok_or_else(|| lacks(order_ref, "write that ran"))?;
        let callback = match order.tasks.last() {
            Some(task) => self.task_callback(*task, &self.unpack(&self.tasks[*task].write.request)),
            None => {
                let task_id = self.id("inline", write.order);
                self.callback(write, &self.unpack(&write.request), answer, task_id, Timestamp::now())
            }
        };
        callback.ok_or_else(|| lacks(order_ref, "callback URL"))
    }

    pub(super) fn set_status(&mut self, id: &str, status: &str) -> Result<(), SellerError> {
        let known = STATUSES.into_iter().find(|known| *known == status);
        let unknown = || SellerError::Invalid(format!("a buy's status is one of {}", STATUSES.join(", ")));
        let (status, buy) = (known.ok_or_else(unknown)?, self.buy(id)?);
        buy.status = status;
        buy.revise("updated");
        Ok(())
    }

    pub(super) fn set_delivery(&mut self, id: &str, spend: f64, impressions: u64) -> Result<(), SellerError> {
        self.buy(id)?.delivered = Delivered { spend, impressions };
        Ok(())
    }

    pub(super) fn age_delivery(&mut self, id: &str) -> Result<(), SellerError> {
        self.buy(id).map(|buy| buy.delivered_earlier = buy.delivered)
    }

    /// Marks a buy as impaired, and returns the notice for its purchase's callback URL.
    pub(super) fn impair(&mut self, id: &str) -> Result<Callback, SellerError> {
        let (now, impairment_id) = (Timestamp::now(), format!("impairment_{id}"));
        let impairment = json!({
            "impairment_id": impairment_id,
            "resource_type": "creative",
            "resource_id": "creative-1",
            "package_ids": [format!("{id}.0")],
            "transition": {"from": "approved", "to": "rejected"},
            "reason_code": "content_rejected",
            "observed_at": now,
        });
        let buy = self.buy(id)?;
        buy.changed
            .extend([("health".into(), "impaired".into()), ("impairments".into(), json!([impairment]))]);
        let result = json!({"notification_type": "impairment", "media_buy_id": id, "health": "impaired", "impairment": impairment});
        let notice = buy.order.and_then(|position| {
            let order = &self.orders[position];
            let (write, _) = order.last.as_ref()?;
            let task_id = order.tasks.last().map_or(self.id("inline", position), |task| self.id(TASK, *task));
            self.callback(write, &self.unpack(&write.request), &Answer::Done(result.into()), task_id, now)
        });
        let mut notice = notice.ok_or_else(|| SellerError::NotFound(format!("callback URL for {id:?}")))?;
        notice.body["notification_id"] = impairment_id.into();
        Ok(notice)
    }

    pub(super) fn start_outage(&mut self, status: u16, retry_after: Option<u32>) -> Result<(), SellerError> {
        let status = StatusCode::from_u16(status).ok().filter(|status| (400..600).contains(&status.as_u16()));
        let status =
            status.ok_or_else(|| SellerError::Invalid("an outage's `status` is from 400 to 599".into()))?;
        self.outage = Some((status, retry_after));
        Ok(())
    }

    pub(super) fn add_buys(&mut self, account_id: &str, count: usize) {
        let tool = Release::V3_2.tool("buy_products").expect("3.2 has it");
        let request = self.pack(samples::buy("unrelated").to_string().as_bytes());
        let account = self.account(&json!({"account_id": account_id}));
        for _ in 0..count {
            self.add_buy(tool, request.clone(), account);
        }
    }

    pub(super) fn forget_keys(&mut self) {
        self.orders.iter_mut().for_each(|order| order.replay = None);
    }

    pub(super) fn buy(&mut self, id: &str) -> Result<&mut Buy, SellerError> {
        let buy = self.find(BUY, id).ok_or_else(|| SellerError::NotFound(format!("media buy {id:?}")))?;
        Ok(&mut self.buys[buy])
    }
}

pub(super) fn lacks(order_ref: &str, what: &str) -> SellerError {
    SellerError::NotFound(format!("{what} for the order {order_ref:?}"))
}
