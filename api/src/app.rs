//! What every handler shares.

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{Caller, Directory, Error, Ledger, NewOperation, OperationView, Staged};
use adcp_ledger_http::{Intake, MAX_CONNECTIONS, Received};
use axum::{body::Body, http::StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::{body, limits::MAX_BODY_BYTES, problem::Problem};

const MAX_BYTES_IN_HAND: usize = 2 * MAX_BODY_BYTES;

pub(crate) type App = Arc<Shared>;

pub(crate) struct Shared {
    pub(crate) ledger: Ledger,
    pub(crate) directory: Arc<Directory>,
    pub(crate) intake: Intake,
    /// A stranger's login form is read in a small room of its own, so that it cannot crowd out a buy.
    pub(crate) login_intake: Intake,
    pub(crate) shutdown: CancellationToken,
}

impl Shared {
    pub(crate) fn new(ledger: Ledger, directory: Arc<Directory>, shutdown: CancellationToken) -> Self {
        let intake = Intake::new(MAX_BODY_BYTES, MAX_CONNECTIONS, MAX_BYTES_IN_HAND);
        Self { ledger, directory, intake, login_intake: Intake::new(16 << 10, 64, 1 << 20), shutdown }
    }

    /// Reads a body into its struct. Keep the [`Received`] while the content is in use: it stands for its room in memory.
    pub(crate) async fn read<T: DeserializeOwned>(
        &self,
        caller: &Caller,
        body: Body,
    ) -> Result<(T, Received), Problem> {
        let (value, room) = self.read_json(caller, body).await?;
        Ok((body::from_value(value)?, room))
    }

    /// The same, as any JSON.
    pub(crate) async fn read_json(&self, caller: &Caller, body: Body) -> Result<(Value, Received), Problem> {
        let mut received = self.intake.read_for(&caller.tenant, body).await?;
        let value = body::strict(&std::mem::take(&mut received.body)).map_err(|why| {
            Problem::new(StatusCode::BAD_REQUEST, "malformed_json", format!("the body {why}"))
        })?;
        Ok((value, received))
    }

    /// Stages a write, starts its dispatch, and waits up to `patience`. The body's `room` is given back once
    /// the write is stored, and no sooner: the staging goes on if the client hangs up.
    pub(crate) async fn submit(
        self: &App,
        caller: Caller,
        id: String,
        new: NewOperation,
        room: Received,
        patience: Duration,
    ) -> Result<Staged, Error> {
        let (app, is_large) = (self.clone(), room.is_large());
        let submit = async move {
            // The ledger first looks at this when the staging has committed.
            let stop = async {
                drop(room);
                app.shutdown.cancelled().await;
            };
            app.ledger.submit_until(&caller, &id, new, patience, stop).await
        };
        if !is_large {
            return submit.await;
        }
        tokio::spawn(submit)
            .await
            .unwrap_or_else(|_| Err(Error::Unavailable("the ledger is shutting down".into())))
    }

    /// The operation once it is settled, paused or in review, or as it is after `patience` or at shutdown.
    pub(crate) async fn wait(
        &self,
        caller: &Caller,
        id: &str,
        patience: Duration,
    ) -> Result<OperationView, Error> {
        match self.shutdown.run_until_cancelled(self.ledger.wait(caller, id, patience)).await {
            Some(outcome) => outcome,
            None => self.ledger.get(caller, id).await,
        }
    }

    /// What an action led to within `patience`. The action is committed, so a failed wait is no error.
    pub(crate) async fn follow(
        &self,
        caller: &Caller,
        acted: OperationView,
        patience: Duration,
    ) -> OperationView {
        if patience.is_zero() || acted.settled {
            return acted;
        }
        self.wait(caller, &acted.id, patience).await.unwrap_or(acted)
    }
}
