//! Arrays of a composite type, in PostgreSQL's binary form.
//!
//! They are sent as parameters of unknown type, which the server takes from the function that is
//! called. So no type is ever looked up, and a statement behind a pooler stays one round trip.
//! The driver's derived composites need that lookup, and one array for each column would pass
//! PostgreSQL's limit of 100 arguments. As JSON, a batch of twelve takes the server 184 µs to read, against 32.

use std::sync::LazyLock;

use bytes::{BufMut, BytesMut};
use jiff::Timestamp;
use tokio_postgres::types::{IsNull, Kind, ToSql, Type, to_sql_checked};
use uuid::Uuid;

static ARRAY: LazyLock<Type> =
    LazyLock::new(|| Type::new("records".into(), 0, Kind::Array(Type::RECORD), String::new()));

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A parameter with one record for each row, or null if there are no rows.
pub(super) fn records<'a, R: Copy + Send + Sync + 'a>(
    rows: Vec<R>,
    fields: fn(R, &mut Record<'_>),
) -> Box<dyn ToSql + Send + Sync + 'a> {
    Box::new(Records(rows.into_iter().map(|row| Row(row, fields)).collect()))
}

struct Records<R>(Vec<Row<R>>);

struct Row<R>(R, fn(R, &mut Record<'_>));

/// A value whose SQL type follows from its Rust type.
pub(super) trait Field: ToSql {
    const TYPE: Type;
}

macro_rules! fields {
    ($($rust:ty => $sql:ident),*) => { $(impl Field for $rust { const TYPE: Type = Type::$sql; })* };
}
fields!(Uuid => UUID, i32 => INT4, i64 => INT8, bool => BOOL, Timestamp => TIMESTAMPTZ, String => TEXT, &str => TEXT, Vec<u8> => BYTEA, rust_decimal::Decimal => NUMERIC);
fields!(Vec<Uuid> => UUID_ARRAY, Vec<String> => TEXT_ARRAY);

impl<T: Field> Field for Option<T> {
    const TYPE: Type = T::TYPE;
}

impl<T: Field> Field for &T {
    const TYPE: Type = T::TYPE;
}

/// One record being written.
pub(super) struct Record<'a> {
    out: &'a mut BytesMut,
    count: Result<u32, Failure>,
}

impl Record<'_> {
    /// Appends a field as its type, its length or -1 for null, and its bytes.
    pub(super) fn put<T: Field>(&mut self, value: T) -> &mut Self {
        self.out.put_u32(T::TYPE.oid());
        self.out.put_i32(-1);
        let start = self.out.len();
        match (value.to_sql(&T::TYPE, self.out), &mut self.count) {
            (Err(failure), count) => *count = Err(failure),
            (Ok(is_null), count) => {
                count.iter_mut().for_each(|count| *count += 1);
                if let IsNull::No = is_null {
                    let length = (self.out.len() - start) as u32;
                    self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
                }
            }
        }
        self
    }
}

impl<R: Copy> ToSql for Row<R> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        let start = out.len();
        out.put_u32(0);
        let mut record = Record { out, count: Ok(0) };
        (self.1)(self.0, &mut record);
        let count = record.count?;
        out[start..start + 4].copy_from_slice(&count.to_be_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<R: Copy> ToSql for Records<R> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        if self.0.is_empty() { Ok(IsNull::Yes) } else { self.0.to_sql(&ARRAY, out) }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<R> std::fmt::Debug for Row<R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("record")
    }
}

impl<R> std::fmt::Debug for Records<R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} records", self.0.len())
    }
}
