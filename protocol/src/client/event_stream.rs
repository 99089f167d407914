//! Server-sent events, read as they arrive.

use std::time::Duration;

use bytes::Bytes;

/// An event grew past the reader's limit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an event is larger than {0} bytes")]
pub struct EventTooLarge(usize);

/// Yields the data of each event, however the stream is cut into chunks. Time is linear in the
/// input, and only the current event is held.
#[derive(Debug)]
pub struct EventStream {
    max_bytes: usize,
    /// The event's data so far, each line ended by LF, and then the unfinished line.
    buffer: Vec<u8>,
    line_start: usize,
    after_cr: bool,
    first_line: bool,
    /// The `id` of the current event, which counts once the event is whole.
    id: Option<Vec<u8>>,
    last_id: Vec<u8>,
    retry: Option<Duration>,
}

impl EventStream {
    /// A reader that holds no more than `max_bytes` of one event.
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            buffer: Vec::new(),
            line_start: 0,
            after_cr: false,
            first_line: true,
            id: None,
            last_id: Vec::new(),
            retry: None,
        }
    }

    /// Drops the unfinished event of a stream that has ended. If the server numbers its events, gives
    /// the id to resume after and how long it asked us to wait.
    pub fn resume(&mut self) -> Option<(&[u8], Option<Duration>)> {
        *self = Self {
            last_id: std::mem::take(&mut self.last_id),
            retry: self.retry,
            ..Self::new(self.max_bytes)
        };
        (!self.last_id.is_empty()).then_some((&self.last_id, self.retry))
    }

    /// Consumes `chunk` up to the end of the next event, and returns that event's data. `None`
    /// means that the chunk is used up.
    pub fn next_event(&mut self, chunk: &mut &[u8]) -> Result<Option<Bytes>, EventTooLarge> {
        while !chunk.is_empty() {
            if std::mem::take(&mut self.after_cr) && chunk[0] == b'\n' {
                *chunk = &chunk[1..];
                continue;
            }
            let (text, rest) = chunk.split_at(memchr::memchr2(b'\r', b'\n', chunk).unwrap_or(chunk.len()));
            if self.buffer.len() + text.len() > self.max_bytes {
                return Err(EventTooLarge(self.max_bytes));
            }
            self.buffer.extend_from_slice(text);
            *chunk = rest.get(1..).unwrap_or_default();
            if let Some(ending) = rest.first() {
                self.after_cr = *ending == b'\r';
                if let Some(data) = self.end_line() {
                    return Ok(Some(data));
                }
            }
        }
        Ok(None)
    }

    fn end_line(&mut self) -> Option<Bytes> {
        let mut line = &self.buffer[self.line_start..];
        if std::mem::take(&mut self.first_line) {
            line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        }
        if let Some(id) = line.strip_prefix(b"id:") {
            self.id = Some(id.trim_ascii_start().into());
        } else if let Some(millis) = line.strip_prefix(b"retry:") {
            self.retry = String::from_utf8_lossy(millis).trim().parse().ok().map(Duration::from_millis);
        } else if line.is_empty() {
            if let Some(id) = self.id.take() {
                self.last_id = id;
            }
            self.buffer.truncate(std::mem::take(&mut self.line_start));
            self.buffer.pop()?;
            return Some(std::mem::take(&mut self.buffer).into());
        }
        match line.strip_prefix(b"data") {
            Some([b':', b' ', value @ ..] | [b':', value @ ..] | value @ []) => {
                let value_start = self.buffer.len() - value.len();
                self.buffer.drain(self.line_start..value_start);
                self.buffer.push(b'\n');
                self.line_start = self.buffer.len();
            }
            _ => self.buffer.truncate(self.line_start),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_whatever_the_chunks_and_line_endings() {
        let stream =
            "\u{feff}data: a\ndata:b\n\n: ping\n\nevent: message\ndatum: x\ndata\ndata:  c\n\ndata: cut";
        for ending in ["\n", "\r\n", "\r"] {
            let stream = stream.replace('\n', ending);
            for size in 1..=stream.len() {
                let (mut reader, mut events) = (EventStream::new(64), Vec::new());
                for mut chunk in stream.as_bytes().chunks(size) {
                    while let Some(data) = reader.next_event(&mut chunk).unwrap() {
                        events.push(data);
                    }
                }
                assert_eq!(events, ["a\nb", "\n c"], "{ending:?} in chunks of {size}");
            }
        }
    }

    #[test]
    fn the_limit_applies_to_one_event_and_not_to_the_stream() {
        let read = |text: String| EventStream::new(32).next_event(&mut text.as_bytes());
        assert_eq!(read(": ping\n".repeat(99) + "data: a\n\n"), Ok(Some("a".into())));
        assert_eq!(read("data: a\n".repeat(99)), Err(EventTooLarge(32)));
        assert_eq!(read("x".repeat(33)), Err(EventTooLarge(32)));
    }
}
