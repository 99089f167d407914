//! Files that commands read. `-` is standard input.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use adcp_ledger_core::{Error, MAX_REQUEST_BYTES};
use adcp_ledger_protocol::{Secret, json};
use serde_json::Value;

/// The largest document or line: a request, and room for the rest of its operation.
pub const MAX_BYTES: usize = MAX_REQUEST_BYTES + (64 << 10);

/// Opens a file, and gives its size if it has one.
pub fn open(path: &Path) -> Result<(Box<dyn BufRead + Send>, Option<u64>), Error> {
    if path == Path::new("-") {
        return Ok((Box::new(BufReader::new(io::stdin())), None));
    }
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    let size = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    Ok((Box::new(BufReader::new(file)), size))
}

/// Reads a file that is one JSON document.
pub fn document(path: &Path) -> Result<Value, Error> {
    let mut bytes = Vec::new();
    let read = open(path)?.0.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    read.map_err(|error| unreadable(path, error))?;
    parse(&bytes).map_err(|why| Error::invalid("", format!("{} {why}", path.display())))
}

/// Parses strictly, as the API does. The error is a predicate, for the caller to give a subject.
pub fn parse(bytes: &[u8]) -> Result<Value, String> {
    if bytes.len() > MAX_BYTES {
        return Err(format!("is larger than {} MiB", MAX_REQUEST_BYTES >> 20));
    }
    if std::str::from_utf8(bytes).is_err() {
        return Err("is not UTF-8: save it with that encoding".into());
    }
    json::parse(without_mark(bytes)).map_err(|error| format!("is not valid JSON: {error}"))
}

/// The bytes without a byte-order mark.
pub fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Reads a secret, which would show in the list of processes if it were an argument.
pub fn secret(path: Option<&Path>) -> Result<Option<String>, Error> {
    let file = |path| Secret::file(if path == Path::new("-") { Path::new("/dev/stdin") } else { path });
    let secret = path.map(|path| file(path).reveal()).transpose();
    Ok(secret.map_err(|error| Error::Config(error.to_string()))?.map(|text| text.to_string()))
}

/// The error for a file that cannot be read.
pub fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::Config(format!("cannot read {}: {error}", path.display()))
}
