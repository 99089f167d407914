//! What people do to operations: check, cancel, resolve, and answer pauses.

use adcp_ledger_protocol::json;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use subtle::ConstantTimeEq;
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    AccessError, Caller, Error, Ledger, MARKER, OperationView, PauseView, Role,
    operations::commit::Change,
    operations::dispatch::with_members,
    rules::machine::{Action, Input, Kind, Resolution, Verdict, Work},
    rules::request::{is_plain_text, within},
    store::Find,
    store::snapshot::{Snapshot, parse},
};

const MAX_NOTE_BYTES: usize = 4096;
const MAX_INPUT_BYTES: usize = 1 << 20;

/// What a resume must repeat exactly.
const FIXED_MEMBERS: [&str; 5] =
    ["account", "idempotency_key", "push_notification_config", "adcp_version", "media_buy_id"];

/// A reviewer's conclusion.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// The write happened. A purchase must name its media buy.
    Completed,
    /// The write did not happen. A purchase gives up its natural key.
    Failed,
    /// The dispute has been dealt with.
    Reviewed,
}

/// The current pause, for its owner.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CurrentPause {
    /// The pause.
    #[serde(flatten)]
    pub pause: PauseView,
    /// What `resume` needs. It is good for this generation only.
    pub token: String,
}

impl Ledger {
    /// Polls or reads back now, and returns the operation once the seller has answered. It never sends the write.
    pub async fn check(&self, caller: &Caller, id: &str) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let mut snapshot = self.load(Find::id(caller, id), false).await?;
        snapshot = self.act(caller, snapshot, "check", Action::Check, None).await?;
        let mut asked = Vec::new();
        while let (due, Some(work)) = self.fire_timers(snapshot.clone()).await?
            && matches!(work, Work::GetTask | Work::Poll | Work::ReadBack)
            && !asked.contains(&work)
        {
            asked.push(work);
            self.perform(due, work, ()).await?;
            snapshot = self.load(Find::Key(snapshot.key), false).await?;
        }
        Ok(snapshot.view())
    }

    /// Settles as `canceled` an operation that provably never ran.
    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let snapshot = self.load(Find::id(caller, id), false).await?;
        Ok(self.act(caller, snapshot, "cancel", Action::Cancel, None).await?.view())
    }

    /// Settles an operation by hand, or closes its dispute. The history keeps who did, and the note.
    pub async fn resolve(
        &self,
        caller: &Caller,
        id: &str,
        outcome: Outcome,
        media_buy_id: Option<&str>,
        note: &str,
    ) -> Result<OperationView, Error> {
        let snapshot = self.load(Find::id(caller, id), false).await?;
        caller.require(Role::Operator)?;
        if note.trim().is_empty() || note.len() > MAX_NOTE_BYTES {
            return Err(Error::invalid("/note", format!("must say why, in at most {MAX_NOTE_BYTES} bytes")));
        }
        let is_purchase = snapshot.op.kind == Kind::Purchase;
        let resolution = match (outcome, media_buy_id) {
            (Outcome::Completed, Some(buy)) if is_purchase && is_plain_text(buy) => {
                Resolution::Completed { media_buy_id: Some(buy.into()) }
            }
            (Outcome::Completed, _) if is_purchase => {
                return Err(Error::invalid(
                    "/media_buy_id",
                    "must name the media buy of a completed purchase",
                ));
            }
            (Outcome::Completed, _) => {
                Resolution::Completed { media_buy_id: snapshot.binding.media_buy_id.clone() }
            }
            (Outcome::Failed, Some(_)) => {
                return Err(Error::invalid("/media_buy_id", "cannot go with a write that did not happen"));
            }
            (Outcome::Failed, None) => Resolution::Failed,
            (Outcome::Reviewed, _) => Resolution::Reviewed,
        };
        Ok(self
            .act(caller, snapshot, "resolve", Action::Resolve(resolution), Some(note.into()))
            .await?
            .view())
    }

    /// The current pause and its resume token, without calling the seller. An unknown operation,
    /// a wrong recovery key and another owner all get [`Error::NotFound`].
    pub async fn pause(
        &self,
        caller: &Caller,
        id: &str,
        recovery_key: Option<&str>,
    ) -> Result<CurrentPause, Error> {
        let snapshot = self.load_as_owner(caller, id, false).await?;
        if let Some(expected) = &snapshot.binding.recovery_key {
            let offered = snapshot.secrets.recovery_digest(recovery_key.unwrap_or_default());
            if !bool::from(offered.0.ct_eq(&expected.0)) {
                return Err(Error::NotFound);
            }
        }
        let now = self.store.db.now().await?;
        let conflict = |why| Error::Conflict { action: "fetch the pause of", id: id.into(), why };
        match snapshot.view().pause {
            None => Err(conflict("it is not paused")),
            Some(pause) if pause.expires_at <= now => Err(conflict("the pause has expired")),
            Some(pause) if !pause.resumable => Err(conflict("the pause is not resumable: see its reason")),
            Some(pause) => Ok(CurrentPause { token: snapshot.secrets.resume_token(pause.generation), pause }),
        }
    }

    /// Stores the answer to a pause, which a worker then sends once. `input` holds members to put
    /// in place in the frozen request; the result must still be a valid request.
    pub async fn resume(
        &self,
        caller: &Caller,
        id: &str,
        token: &str,
        input: Value,
    ) -> Result<OperationView, Error> {
        let snapshot = self.load_as_owner(caller, id, true).await?;
        let generation = snapshot.op.pauses;
        let is_current =
            bool::from(snapshot.secrets.resume_token(generation).as_bytes().ct_eq(token.as_bytes()));
        let Some(frozen) = snapshot.request.as_deref().filter(|_| is_current && snapshot.op.pause.is_some())
        else {
            return Err(Error::Conflict {
                action: "resume",
                id: id.into(),
                why: "the token is not that of a current, resumable pause",
            });
        };
        check_input(&snapshot, frozen, &input)?;
        Ok(self.act(caller, snapshot, "resume", Action::Resume { generation, input }, None).await?.view())
    }

    /// After a restore from backup, and before any other process runs: turns every unsent operation
    /// uncertain, since it may have been sent after the backup was taken. Returns how many operations were open.
    pub async fn restored(&self) -> Result<u64, Error> {
        let (mut after, mut count) = (Uuid::nil(), 0);
        loop {
            let keys = self.store.open_keys_after(after).await?;
            let Some(last) = keys.last() else { return Ok(count) };
            (after, count) = (*last, count + keys.len() as u64);
            let mark = async |key| {
                let snapshot = self.load(Find::Key(key), false).await?;
                let policy = self.policy(&snapshot.binding).await;
                self.apply(snapshot, &policy, &Change::new(Input::Acted(Action::Restored))).await.map(drop)
            };
            stream::iter(keys).map(mark).buffer_unordered(256).try_collect::<()>().await?;
        }
    }

    async fn load_as_owner(&self, caller: &Caller, id: &str, with_request: bool) -> Result<Snapshot, Error> {
        let snapshot = self.load(Find::id(caller, id), with_request).await?;
        if snapshot.binding.principal != caller.principal || caller.role < Role::Buyer {
            return Err(Error::NotFound);
        }
        match self.peer(snapshot.binding.access()).await {
            Ok(_) => Ok(snapshot),
            Err(AccessError::Unavailable(why)) => Err(Error::Unavailable(why)),
            Err(_) => Err(Error::NotFound),
        }
    }

    async fn act(
        &self,
        caller: &Caller,
        snapshot: Snapshot,
        name: &'static str,
        action: Action,
        note: Option<String>,
    ) -> Result<Snapshot, Error> {
        let policy = self.policy(&snapshot.binding).await;
        let change = Change {
            actor: Some(caller.principal.clone()),
            detail: note,
            ..Change::new(Input::Acted(action))
        };
        let applied = self.apply(snapshot, &policy, &change).await?;
        match applied.verdict {
            Verdict::Declined(why) => {
                Err(Error::Conflict { action: name, id: applied.snapshot.binding.id.clone(), why })
            }
            _ => Ok(applied.snapshot),
        }
    }
}

fn check_input(snapshot: &Snapshot, frozen: &[u8], input: &Value) -> Result<(), Error> {
    if !input.is_object() || json::canonical(input).len() > MAX_INPUT_BYTES {
        return Err(Error::invalid("/input", "must be an object of at most 1 MiB"));
    }
    if let Some(pointer) = json::find_unsafe_integer(input) {
        return Err(Error::invalid(
            &format!("/input{pointer}"),
            "is beyond 2^53, so the seller would round it",
        ));
    }
    let (before, after): (Value, _) = (parse(frozen)?, with_members(frozen, input)?);
    let marker = format!("context/{MARKER}");
    for path in FIXED_MEMBERS.into_iter().chain([marker.as_str()]).map(|path| format!("/{path}")) {
        if before.pointer(&path) != after.pointer(&path) {
            return Err(Error::invalid(&format!("/input{path}"), "cannot be changed by a resume"));
        }
    }
    snapshot.binding.tool()?.check_request(&after).map_err(|violations| within("/input", violations))
}
