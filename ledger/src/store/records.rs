//! Arrays of a composite type, in PostgreSQL's binary form.
//!
//! They are sent as parameters of unknown type, which the server takes from the function that is
//! called. So no type is ever looked up, and a statement behind a pooler stays one round trip.

use bytes::{BufMut, BytesMut};
use jiff::Timestamp;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};
use uuid::Uuid;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A parameter with one record for each row, or null if there are no rows.
pub(super) fn records<'a, R: Copy + Send + Sync + 'a>(
    rows: Vec<R>,
    fields: fn(R, &mut Record<'_>),
) -> Box<dyn ToSql + Send + Sync + 'a> {
    Box::new(Records { rows, fields })
}

struct Records<R> {
    rows: Vec<R>,
    fields: fn(R, &mut Record<'_>),
}

/// A value whose SQL type follows from its Rust type.
pub(super) trait Field: ToSql {
    const TYPE: Type;
}

macro_rules! fields {
    ($($rust:ty => $sql:ident),*) => { $(impl Field for $rust { const TYPE: Type = Type::$sql; })* };
}
fields!(Uuid => UUID, i32 => INT4, i64 => INT8, bool => BOOL, Timestamp => TIMESTAMPTZ, String => TEXT, &str => TEXT, Vec<u8> => BYTEA, rust_decimal::Decimal => NUMERIC);

impl<T: Field> Field for Option<T> {
    const TYPE: Type = T::TYPE;
}

impl<T: Field> Field for &T {
    const TYPE: Type = T::TYPE;
}

/// One record being written.
pub(super) struct Record<'a> {
    out: &'a mut BytesMut,
    count: usize,
    failure: Option<Failure>,
}

impl Record<'_> {
    pub(super) fn put<T: Field>(&mut self, value: T) -> &mut Self {
        self.count += 1;
        self.out.put_u32(T::TYPE.oid());
        let length = Blank::leave(self.out);
        match value.to_sql(&T::TYPE, self.out) {
            Ok(IsNull::No) => length.fill_with_length(self.out),
            Ok(IsNull::Yes) => {}
            Err(failure) => self.failure = Some(failure),
        }
        self
    }
}

/// Room for a number that is known only later. Left as it is, it says "null".
struct Blank(usize);

impl Blank {
    fn leave(out: &mut BytesMut) -> Self {
        out.put_i32(-1);
        Self(out.len())
    }

    fn fill(self, out: &mut BytesMut, number: usize) {
        out[self.0 - 4..self.0].copy_from_slice(&(number as u32).to_be_bytes());
    }

    fn fill_with_length(self, out: &mut BytesMut) {
        let length = out.len() - self.0;
        self.fill(out, length);
    }
}

impl<R: Copy> ToSql for Records<R> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        if self.rows.is_empty() {
            return Ok(IsNull::Yes);
        }
        let (dimensions, has_nulls, first_index) = (1, 0, 1);
        for word in [dimensions, has_nulls, Type::RECORD.oid(), self.rows.len() as u32, first_index] {
            out.put_u32(word);
        }
        for row in &self.rows {
            let (length, fields) = (Blank::leave(out), Blank::leave(out));
            let mut record = Record { out, count: 0, failure: None };
            (self.fields)(*row, &mut record);
            let count = record.failure.map_or(Ok(record.count), Err)?;
            fields.fill(out, count);
            length.fill_with_length(out);
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<R> std::fmt::Debug for Records<R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} records", self.rows.len())
    }
}
