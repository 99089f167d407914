//! Exact amounts, and the one way in which they are read, written and shown.

use std::{fmt, str::FromStr};

use rust_decimal::{Decimal, RoundingStrategy, prelude::ToPrimitive};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// Amounts are kept in millionths, which drops the noise of a caller's floating-point arithmetic.
const KEPT_PLACES: u32 = 6;

/// A larger figure counts as this one, so that no sum can overflow.
const LARGEST: u64 = 1_000_000_000_000_000_000;

/// An ISO 4217 currency code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Currency([u8; 3]);

/// Text that is no currency code.
#[derive(Debug, thiserror::Error)]
#[error("a currency is three capital letters, such as USD")]
pub struct NotACurrency;

impl Currency {
    /// The code.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).expect("a code is ASCII")
    }

    /// How many decimal places it is shown with.
    pub fn places(self) -> u32 {
        match self.as_str() {
            "BIF" | "CLP" | "DJF" | "GNF" | "ISK" | "JPY" | "KMF" | "KRW" | "PYG" | "RWF" | "UGX" | "UYI"
            | "VND" | "VUV" | "XAF" | "XOF" | "XPF" => 0,
            "BHD" | "IQD" | "JOD" | "KWD" | "LYD" | "OMR" | "TND" => 3,
            "CLF" | "UYW" => 4,
            _ => 2,
        }
    }

    /// The currency that a JSON member names, if it names one.
    pub fn of(value: &Value) -> Option<Self> {
        value.as_str()?.parse().ok()
    }
}

impl FromStr for Currency {
    type Err = NotACurrency;

    fn from_str(text: &str) -> Result<Self, NotACurrency> {
        let code: [u8; 3] = text.as_bytes().try_into().map_err(|_| NotACurrency)?;
        code.iter().all(u8::is_ascii_uppercase).then_some(Self(code)).ok_or(NotACurrency)
    }
}

impl TryFrom<String> for Currency {
    type Error = NotACurrency;

    fn try_from(text: String) -> Result<Self, NotACurrency> {
        text.parse()
    }
}

impl From<Currency> for String {
    fn from(currency: Currency) -> Self {
        currency.as_str().into()
    }
}

impl fmt::Display for Currency {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl fmt::Debug for Currency {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// An exact amount in one currency. It is shown as `12,500.00 USD`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Money {
    /// How much.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub amount: Decimal,
    /// The ISO 4217 code.
    #[schema(value_type = String, pattern = "^[A-Z]{3}$")]
    pub currency: Currency,
}

impl Money {
    /// This much of `currency`.
    pub fn new(amount: impl Into<Decimal>, currency: Currency) -> Self {
        Self { amount: amount.into(), currency }
    }

    /// The amount with the currency's own places, a half rounded up: `12500.00`. For CSV.
    pub fn figure(&self) -> String {
        let places = self.currency.places();
        let rounded = self.amount.round_dp_with_strategy(places, RoundingStrategy::MidpointAwayFromZero);
        format!("{rounded:.*}", places as usize)
    }

    /// The same with its thousands marked: `12,500.00`. For a column whose currency is shown elsewhere.
    pub fn grouped(&self) -> String {
        let mut text = self.figure();
        let (first, mut at) = (usize::from(text.starts_with('-')), text.find('.').unwrap_or(text.len()));
        while at > first + 3 {
            at -= 3;
            text.insert(at, ',');
        }
        text
    }
}

impl fmt::Display for Money {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{} {}", self.grouped(), self.currency))
    }
}

/// The decimal that a JSON number was written as. A negative number is no amount, nor is anything else.
pub fn decimal(value: &Value) -> Option<Decimal> {
    if let Some(whole) = value.as_u64() {
        return Some(whole.min(LARGEST).into());
    }
    let float = value.as_f64().filter(|float| *float >= 0.0)?.abs();
    if float >= LARGEST as f64 {
        return Some(LARGEST.into());
    }
    // The shortest text that gives this float back is the one that its author wrote.
    let written = if float < 1e-9 { Decimal::ZERO } else { float.to_string().parse().ok()? };
    Some(written.round_dp_with_strategy(KEPT_PLACES, RoundingStrategy::MidpointAwayFromZero).normalize())
}

/// A decimal as a JSON number, for `#[serde(with)]`.
pub mod number {
    use serde::{Deserializer, Serializer, de, ser};

    use super::*;

    /// Writes a whole amount with no fraction.
    pub fn serialize<S: Serializer>(amount: &Decimal, serializer: S) -> Result<S::Ok, S::Error> {
        match amount.to_i64().filter(|_| amount.is_integer()) {
            Some(whole) => serializer.serialize_i64(whole),
            None => serializer.serialize_f64(amount.to_string().parse().map_err(ser::Error::custom)?),
        }
    }

    /// Refuses a negative amount.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Decimal, D::Error> {
        let wrong = || de::Error::custom("an amount is a number, and not negative");
        decimal(&Value::deserialize(deserializer)?).ok_or_else(wrong)
    }
}

/// The same or null, for `#[serde(serialize_with)]`.
pub fn optional_number<S: serde::Serializer>(
    amount: &Option<Decimal>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match amount {
        Some(amount) => number::serialize(amount, serializer),
        None => serializer.serialize_none(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn money(amount: Value, currency: &str) -> Money {
        serde_json::from_value(json!({"amount": amount, "currency": currency})).unwrap()
    }

    #[test]
    fn an_amount_is_shown_with_its_currencys_places_and_a_half_rounded_up() {
        assert_eq!(money(json!(12500), "USD").to_string(), "12,500.00 USD");
        assert_eq!(money(json!(1.005), "USD").to_string(), "1.01 USD");
        assert_eq!(money(json!(999_999.995), "EUR").to_string(), "1,000,000.00 EUR");
        assert_eq!(money(json!(1234.5), "JPY").to_string(), "1,235 JPY");
        assert_eq!(money(json!(100.5), "KWD").figure(), "100.500");
        assert_eq!(Money::new(-123_456, "USD".parse().unwrap()).grouped(), "-123,456.00");
    }

    #[test]
    fn sums_are_exact_and_go_out_as_plain_numbers() {
        let sum = decimal(&json!(0.1)).unwrap() + decimal(&json!(0.2)).unwrap();
        let text = |amount| serde_json::to_string(&Money::new(amount, "USD".parse().unwrap())).unwrap();
        assert_eq!(text(sum), r#"{"amount":0.3,"currency":"USD"}"#);
        assert_eq!(text(sum * Decimal::TEN), r#"{"amount":3,"currency":"USD"}"#);
        assert_eq!(decimal(&json!(0.1 + 0.2)), Some(sum));
    }

    #[test]
    fn what_is_no_amount_is_refused_and_a_huge_one_stays_huge() {
        for wrong in [json!(-1), json!(-0.01), json!("5"), json!(null)] {
            assert_eq!(decimal(&wrong), None);
        }
        assert_eq!(decimal(&json!(1e300)), Some(LARGEST.into()));
        assert_eq!(decimal(&json!(u64::MAX)), Some(LARGEST.into()));
        assert_eq!(decimal(&json!(5e-324)), Some(Decimal::ZERO));
        assert!(["usd", "US", "USDT", "€"].iter().all(|code| code.parse::<Currency>().is_err()));
    }
}
