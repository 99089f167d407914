//! Fetching a seller's question, and storing the answer to it.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use subtle::ConstantTimeEq;
use utoipa::ToSchema;

use crate::{
    Error,
    ledger::Ledger,
    queries::view::{OperationView, PauseView},
    rules::{
        json::to_json,
        machine::Action,
        parties::{Caller, Role},
        request,
        snapshot::Snapshot,
    },
    sellers::{
        access::AccessError,
        gate::{Call, Visit},
    },
    store::Find,
};

/// How much of an answer the history shows.
const MAX_SHOWN_CHARS: usize = 4096;

/// The current pause, for whoever may answer it.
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
    /// The current pause and its resume token, without calling the seller. It is for the principal that staged
    /// the operation, with its recovery key if it has one, and for any other operator of the tenant. An unknown
    /// operation, a wrong recovery key and anyone else all get [`Error::NotFound`].
    pub async fn pause(
        &self,
        caller: &Caller,
        id: &str,
        recovery_key: Option<&str>,
    ) -> Result<CurrentPause, Error> {
        let snapshot = self.load_to_answer(caller, id, false).await?;
        let expected =
            snapshot.binding.recovery_key.filter(|_| snapshot.binding.principal == caller.principal);
        let offered = snapshot.secrets.recovery_digest(recovery_key.unwrap_or_default());
        if expected.is_some_and(|expected| !bool::from(offered.0.ct_eq(&expected.0))) {
            return Err(Error::NotFound);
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
        let snapshot = self.load_to_answer(caller, id, true).await?;
        let generation = generation_of(token, &snapshot, "resume")?;
        request::check_answer(&snapshot, &input)?;
        let shown =
            snapshot.redacted(to_json(&input).as_bytes()).to_string().chars().take(MAX_SHOWN_CHARS).collect();
        Ok(self
            .act(caller, snapshot, "resume", Action::Resume { generation, input }, Some(shown))
            .await?
            .view())
    }

    /// Says no to a pause: the operation is `canceled`, and nobody can answer it afterwards. The seller is sent
    /// nothing, since it may take any answer for a yes. If it books all the same, that raises a dispute.
    pub async fn decline_pause(
        &self,
        caller: &Caller,
        id: &str,
        token: &str,
        note: Option<&str>,
    ) -> Result<OperationView, Error> {
        let snapshot = self.load_to_answer(caller, id, false).await?;
        let action = Action::DeclinePause { generation: generation_of(token, &snapshot, "decline")? };
        Ok(self.act(caller, snapshot, "decline", action, super::actions::checked_note(note)?).await?.view())
    }

    async fn load_to_answer(&self, caller: &Caller, id: &str, with_request: bool) -> Result<Snapshot, Error> {
        let snapshot = match with_request {
            true => self.store.load_to_consult(Find::id(caller, id), &caller.tenant).await?,
            false => self.store.load(Find::id(caller, id), false).await?,
        };
        let is_owner = snapshot.binding.principal == caller.principal;
        if caller.role < if is_owner { Role::Buyer } else { Role::Operator } {
            return Err(Error::NotFound);
        }
        let visit = Visit { principal: &caller.principal, ..Visit::of(&snapshot.binding, Call::Write) };
        match self.gate.authorize(visit).await {
            Ok(_) => Ok(snapshot),
            Err(AccessError::Unavailable(why)) => Err(Error::Unavailable(why)),
            Err(_) => Err(Error::NotFound),
        }
    }
}

/// The generation of the current pause, if `token` is its own.
fn generation_of(token: &str, snapshot: &Snapshot, action: &'static str) -> Result<u32, Error> {
    let generation = snapshot.op.pauses;
    let is_current = bool::from(snapshot.secrets.resume_token(generation).as_bytes().ct_eq(token.as_bytes()));
    if !is_current || snapshot.op.pause().is_none() {
        let why = "the token is not that of a current, resumable pause";
        return Err(Error::Conflict { action, id: snapshot.binding.id.to_string(), why });
    }
    Ok(generation)
}
