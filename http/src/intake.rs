//! Reading request bodies.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use adcp_ledger_protocol::{
    budget::{self, Budget, PARSED, Party, Room},
    json,
};
use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout, timeout_at},
};

/// A body has this long to arrive, and a second more for each 256 KiB that has.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const BYTES_PER_EXTRA_SECOND: f64 = (256 << 10) as f64;

/// How long a body waits for room to arrive in, and then for room to be worked on.
const WAIT_TO_ARRIVE: Duration = Duration::from_secs(2);
const WAIT_TO_PARSE: Duration = Duration::from_secs(10);

/// A body up to this size takes nothing from the shared budget, so large ones cannot crowd it out.
/// The cap on connections bounds these.
pub const SMALL_BODY_BYTES: usize = 8 << 10;

/// The room that one listener has for requests.
#[derive(Clone)]
pub struct Intake {
    max_body: usize,
    requests: Arc<Semaphore>,
    arriving: Budget,
}

/// A whole body, with room to parse it and work on it. Drop this once that is done, and before any long wait.
pub struct Received {
    /// The exact bytes, which keep their own room.
    pub body: Bytes,
    parsing: Mutex<Room>,
    _place: OwnedSemaphorePermit,
}

impl Received {
    /// Whether it is large enough to count against the process's memory.
    pub fn is_large(&self) -> bool {
        !self.parsing().is_free()
    }

    /// Gives back the room for parsing, and keeps that for the bytes. Sellers' replies need the same room, so
    /// whoever keeps the bytes while a seller is called must call this first.
    pub fn rest(&self) {
        *self.parsing() = Room::default();
    }

    fn parsing(&self) -> MutexGuard<'_, Room> {
        self.parsing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Why a body was not read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    /// It is over the limit.
    TooLarge,
    /// It holds too many objects and values.
    TooHeavy,
    /// It stopped arriving.
    TooSlow,
    /// The connection broke, or the framing was wrong.
    Broken,
    /// The process has no room for it now.
    Busy,
}

impl Rejection {
    /// The status to answer with. A 503 should carry `Retry-After`.
    pub fn status(self) -> StatusCode {
        match self {
            Self::TooLarge | Self::TooHeavy => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Broken => StatusCode::BAD_REQUEST,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl Intake {
    /// Room for `max_requests` at once, each body up to `max_body`. Those over a sixteenth of that share
    /// `max_bytes` while they arrive, and the rest a quarter as much.
    pub fn new(max_body: usize, max_requests: usize, max_bytes: usize) -> Self {
        let arriving = Budget::new(SMALL_BODY_BYTES, max_body / 16, max_bytes / 4, max_bytes);
        Self { max_body, requests: Arc::new(Semaphore::new(max_requests)), arriving }
    }

    /// Reads the body of a sender that is not known yet. All such senders share one party's room.
    pub async fn read(&self, body: Body) -> Result<Received, Rejection> {
        self.read_for("", body).await
    }

    /// Reads a body in the room of `sender`, such as a tenant, which cannot use up everyone else's.
    pub async fn read_for(&self, sender: &str, body: Body) -> Result<Received, Rejection> {
        let party = Party::named(sender);
        let (body, arrived) = self.arrive(party, body).await?;
        let place = self.requests.clone().try_acquire_owned().map_err(|_| Rejection::Busy)?;
        let weight = json::weight(&body);
        if weight > json::MAX_WEIGHT {
            return Err(Rejection::TooHeavy);
        }
        let room = timeout(WAIT_TO_PARSE, PARSED.take(party, budget::cost(body.len(), weight))).await;
        Ok(Received {
            body: arrived.keep_with(body),
            parsing: room.map_err(|_| Rejection::Busy)?.into(),
            _place: place,
        })
    }

    async fn arrive(&self, party: Party, mut body: Body) -> Result<(Bytes, Room), Rejection> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let (started, mut bytes, mut room) = (Instant::now(), Vec::new(), Room::default());
        loop {
            let needed = declared.unwrap_or(bytes.len());
            if needed > self.max_body {
                return Err(Rejection::TooLarge);
            }
            let cover = self.arriving.cover(party, &mut room, needed, declared.unwrap_or(self.max_body));
            timeout(WAIT_TO_ARRIVE, cover).await.map_err(|_| Rejection::Busy)?;
            bytes.reserve(needed.saturating_sub(bytes.len()));
            let extra = Duration::from_secs_f64(bytes.len() as f64 / BYTES_PER_EXTRA_SECOND);
            match timeout_at(started + BODY_TIMEOUT + extra, body.frame())
                .await
                .map_err(|_| Rejection::TooSlow)?
            {
                Some(frame) => bytes.extend_from_slice(
                    &frame.map_err(|_| Rejection::Broken)?.into_data().unwrap_or_default(),
                ),
                None => return Ok((bytes.into(), room)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_is_refused_past_each_limit_and_room_comes_back() {
        const MAX: usize = 4 << 20;
        let intake = Intake::new(MAX, 2, 2 * MAX);
        let read = async |length: usize| intake.read(vec![b' '; length].into()).await;
        assert_eq!(read(MAX + 1).await.err(), Some(Rejection::TooLarge));
        let heavy = format!("[{}0]", r#"{"a":1},"#.repeat(400_000));
        assert_eq!(intake.read(heavy.into()).await.err(), Some(Rejection::TooHeavy));
        let both = (read(MAX).await.unwrap(), read(0).await.unwrap());
        assert_eq!(read(0).await.err(), Some(Rejection::Busy));
        drop(both);
        assert_eq!(read(MAX).await.unwrap().body.len(), MAX);
    }
}
