//! Reading request bodies.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

/// A body has this long to arrive, and a second more for each 256 KiB that has.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const BYTES_PER_EXTRA_SECOND: f64 = (256 << 10) as f64;

/// A body up to this size takes nothing from the shared budget, so large ones cannot crowd it out.
/// The cap on connections bounds these.
pub const SMALL_BODY_BYTES: usize = 8 << 10;

/// The room that one listener has for requests.
#[derive(Clone)]
pub struct Intake {
    max_body: usize,
    requests: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// A whole body. Its room is given back when this is dropped.
pub struct Received {
    /// The exact bytes.
    pub body: Bytes,
    _room: (Option<OwnedSemaphorePermit>, OwnedSemaphorePermit),
}

/// Why a body was not read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    /// It is over the limit.
    TooLarge,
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
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Broken => StatusCode::BAD_REQUEST,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl Intake {
    /// Room for `max_requests` at once, each body up to `max_body` and all together up to `max_bytes`.
    pub fn new(max_body: usize, max_requests: usize, max_bytes: usize) -> Self {
        Self {
            max_body,
            requests: Arc::new(Semaphore::new(max_requests)),
            bytes: Arc::new(Semaphore::new(max_bytes)),
        }
    }

    /// Reads a body. Room is taken as bytes arrive, so a slow sender holds only what it has sent.
    pub async fn read(&self, mut body: Body) -> Result<Received, Rejection> {
        if body.size_hint().lower() > self.max_body as u64 {
            return Err(Rejection::TooLarge);
        }
        let (started, mut bytes, mut room) = (Instant::now(), Vec::new(), None::<OwnedSemaphorePermit>);
        while !body.is_end_stream() {
            let deadline =
                started + BODY_TIMEOUT + Duration::from_secs_f64(bytes.len() as f64 / BYTES_PER_EXTRA_SECOND);
            let Some(frame) =
                tokio::time::timeout_at(deadline, body.frame()).await.map_err(|_| Rejection::TooSlow)?
            else {
                break;
            };
            let Ok(chunk) = frame.map_err(|_| Rejection::Broken)?.into_data() else { continue };
            let total = bytes.len() + chunk.len();
            let charged = chunk.len().min(total.saturating_sub(SMALL_BODY_BYTES));
            let size = u32::try_from(charged).ok().filter(|_| total <= self.max_body);
            let more = self
                .bytes
                .clone()
                .try_acquire_many_owned(size.ok_or(Rejection::TooLarge)?)
                .map_err(|_| Rejection::Busy)?;
            match &mut room {
                Some(room) => room.merge(more),
                None => room = Some(more),
            }
            bytes.extend_from_slice(&chunk);
        }
        let place = self.requests.clone().try_acquire_owned().map_err(|_| Rejection::Busy)?;
        Ok(Received { body: bytes.into(), _room: (room, place) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_is_refused_past_each_limit_and_room_comes_back() {
        let intake = Intake::new(SMALL_BODY_BYTES + 4, 2, 4);
        let read = async |over_small: usize| intake.read(vec![0; SMALL_BODY_BYTES + over_small].into()).await;
        assert_eq!(read(5).await.err(), Some(Rejection::TooLarge));
        let large = read(4).await.unwrap();
        assert_eq!(read(1).await.err(), Some(Rejection::Busy));
        let small = read(0).await.unwrap();
        assert_eq!(read(0).await.err(), Some(Rejection::Busy));
        drop((large, small));
        assert_eq!(read(4).await.unwrap().body.len(), SMALL_BODY_BYTES + 4);
    }
}
