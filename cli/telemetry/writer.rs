//! Standard error behind a bounded buffer, so that a reader who stalls costs log lines and never a buy.

use std::{
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

const CAPACITY: usize = 1 << 20;
/// The least time between writes, which lets a busy process write many lines at once.
const PACE: Duration = Duration::from_millis(5);

/// Each write is one whole line, which is kept or dropped.
#[derive(Default)]
pub struct Buffer {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    dropped: u64,
    is_writing: bool,
}

impl Buffer {
    /// Starts the thread that writes.
    pub fn start() -> Arc<Self> {
        let buffer = Arc::new(Self::default());
        let shared = buffer.clone();
        std::thread::spawn(move || shared.drain());
        buffer
    }

    /// Waits for what has been logged to be written, for at most `patience`.
    pub fn flush_within(&self, patience: Duration) {
        drop(
            self.changed
                .wait_timeout_while(self.lock(), patience, |it| it.is_writing || !it.lines.is_empty()),
        );
    }

    fn drain(&self) {
        let mut lines = Vec::new();
        loop {
            let state = self.changed.wait_while(self.lock(), |state| state.lines.is_empty());
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            std::mem::swap(&mut lines, &mut state.lines);
            let dropped = std::mem::take(&mut state.dropped);
            state.is_writing = true;
            drop(state);
            drop(io::stderr().write_all(&lines));
            lines.clear();
            if dropped > 0 {
                tracing::warn!(
                    lines = dropped,
                    "logs were dropped because standard error was not being read"
                );
            }
            self.lock().is_writing = false;
            self.changed.notify_all();
            std::thread::sleep(PACE);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Write for &Buffer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.lock();
        if state.lines.is_empty() {
            self.changed.notify_all();
        }
        if state.lines.len() < CAPACITY {
            state.lines.extend_from_slice(line);
        } else {
            state.dropped += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
