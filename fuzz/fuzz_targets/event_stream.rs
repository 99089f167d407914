#![no_main]

use adcp_ledger_protocol::client::{EventStream, EventTooLarge};

const MAX_EVENT_BYTES: usize = 200;

fn events(stream: &[u8], chunk_size: usize) -> Result<Vec<Vec<u8>>, EventTooLarge> {
    let (mut reader, mut events) = (EventStream::new(MAX_EVENT_BYTES), Vec::new());
    for mut chunk in stream.chunks(chunk_size) {
        while let Some(data) = reader.next_event(&mut chunk)? {
            assert!(data.len() <= MAX_EVENT_BYTES);
            events.push(data.to_vec());
        }
        assert!(chunk.is_empty());
    }
    Ok(events)
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (size, stream) = input;
    assert_eq!(events(stream, usize::from(size) + 1), events(stream, usize::MAX));
});
