//! Strict paths and query strings.

use std::{str::FromStr, time::Duration};

use adcp_ledger_core::{Error, Filter, State};
use axum::{
    extract::{FromRequestParts, Path},
    http::{StatusCode, Uri, request::Parts},
};
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::{limits::MAX_WAIT, problem::Problem};

/// More than any route takes, so that some are left over and refused.
const MAX_PARAMS: usize = 64;

/// A route's variable steps. Bytes that are not text name nothing.
pub(crate) struct Steps<T = String>(pub(crate) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Steps<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let Path(steps) = Path::from_request_parts(parts, state).await.map_err(|_| Error::NotFound)?;
        Ok(Self(steps))
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the parameter")]
pub(crate) struct Id {
    /// The caller's id for the operation.
    #[param(pattern = "^[A-Za-z0-9_.:~@+=-]{1,255}$", example = "op-1")]
    id: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the parameter")]
pub(crate) struct Wait {
    /// How many seconds to wait for the operation to be settled, paused or in review. More than 300 is 300.
    #[param(minimum = 0)]
    wait: Option<f64>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the parameters")]
pub(crate) struct Paging {
    /// The `next_cursor` of the page before, under the same filters.
    cursor: Option<String>,
    /// The size of the page: 50 by default, and never more than 500.
    #[param(minimum = 1)]
    limit: Option<usize>,
}

/// The parameters of a query string or a form that have not been taken yet.
pub(crate) struct Params {
    rest: Vec<(String, String)>,
    known: Vec<&'static str>,
}

fn bad_query(detail: String) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "bad_query", detail)
}

impl Params {
    pub(crate) fn parse(encoded: &[u8]) -> Self {
        Self {
            rest: url::form_urlencoded::parse(encoded).into_owned().take(MAX_PARAMS).collect(),
            known: Vec::new(),
        }
    }

    pub(crate) fn of(uri: &Uri) -> Self {
        Self::parse(uri.query().unwrap_or_default().as_bytes())
    }

    /// A browser sends a field that was left blank as an empty one.
    pub(crate) fn without_blanks(mut self) -> Self {
        self.rest.retain(|(_, value)| !value.trim().is_empty());
        self
    }

    /// What `take` makes of a URL's parameters. One left over is refused: a misspelt filter would list everything.
    pub(crate) fn read<T>(
        uri: &Uri,
        take: impl FnOnce(&mut Self) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let mut params = Self::of(uri);
        let taken = take(&mut params)?;
        params.finish().map(|()| taken)
    }

    /// Refuses every parameter.
    pub(crate) fn none(uri: &Uri) -> Result<(), Problem> {
        Self::of(uri).finish()
    }

    pub(crate) fn finish(self) -> Result<(), Problem> {
        let Some((name, _)) = self.rest.first() else { return Ok(()) };
        Err(bad_query(match &self.known[..] {
            known if known.contains(&name.as_str()) => format!("the parameter `{name}` is given twice"),
            [] => format!("`{name:.100}` is not known: this route takes no parameters"),
            known => format!("`{name:.100}` is not known: this route takes {}", known.join(", ")),
        }))
    }

    pub(crate) fn text(&mut self, name: &'static str) -> Option<String> {
        self.known.push(name);
        let index = self.rest.iter().position(|(given, _)| given == name)?;
        Some(self.rest.remove(index).1)
    }

    fn typed<T>(
        &mut self,
        name: &'static str,
        rule: impl FnOnce() -> String,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        let refuse = || bad_query(format!("the parameter `{name}` must be {}", rule()));
        self.text(name).map(|text| parse(&text).ok_or_else(refuse)).transpose()
    }

    pub(crate) fn parsed<T: FromStr>(
        &mut self,
        name: &'static str,
        rule: &str,
    ) -> Result<Option<T>, Problem> {
        self.typed(name, || rule.into(), |text| text.parse().ok())
    }

    pub(crate) fn flag(&mut self, name: &'static str) -> Result<Option<bool>, Problem> {
        self.typed(name, || "true or false".into(), |text| text.to_ascii_lowercase().parse().ok())
    }

    pub(crate) fn page_size(&mut self) -> Result<usize, Problem> {
        let limit = self.parsed::<std::num::NonZeroUsize>("limit", "a whole number from 1")?;
        Ok(limit.map_or(Filter::DEFAULT_LIMIT, usize::from).min(Filter::MAX_LIMIT))
    }

    pub(crate) fn cursor(&mut self) -> Option<String> {
        self.text("cursor").filter(|cursor| !cursor.is_empty())
    }

    pub(crate) fn wait(&mut self) -> Result<Duration, Problem> {
        let parse = |text: &str| patience(text.parse().ok()?);
        Ok(self.typed("wait", || "a number of seconds from 0".into(), parse)?.unwrap_or_default())
    }

    pub(crate) fn time(&mut self, name: &'static str) -> Result<Option<Timestamp>, Problem> {
        self.typed(name, || "an RFC 3339 time or a date, such as 2030-01-31T12:00:00Z".into(), time)
    }

    pub(crate) fn filter(&mut self) -> Result<Filter, Problem> {
        let states = || format!("one of {}", State::ALL.map(State::as_str).join(", "));
        Ok(Filter {
            state: self.typed("state", states, State::parse)?,
            seller: self.text("seller"),
            tool: self.text("tool"),
            purchases: false,
            staged_by: self.text("staged_by"),
            account: self.text("account"),
            natural_key: self.text("natural_key"),
            media_buy_id: self.text("media_buy_id"),
            purchase_order_ref: self.text("purchase_order_ref"),
            disputed: self.flag("disputed")?,
            settled_from: self.time("settled_from")?,
            settled_to: self.time("settled_to")?,
            cursor: self.cursor(),
            limit: Some(self.page_size()?),
        })
    }
}

/// A wait of so many seconds, cut to the limit.
pub(crate) fn patience(seconds: f64) -> Option<Duration> {
    (seconds >= 0.0).then(|| Duration::from_secs_f64(seconds.abs().min(MAX_WAIT.as_secs_f64())))
}

/// A date alone is midnight UTC. An offset's `+` that was not escaped arrives as a space.
fn time(text: &str) -> Option<Timestamp> {
    if text.len() == "2030-01-31".len() {
        return TimeZone::UTC.to_timestamp(text.parse::<Date>().ok()?.into()).ok();
    }
    let with_plus =
        || text.rsplit_once(' ').and_then(|(time, offset)| format!("{time}+{offset}").parse().ok());
    text.parse().ok().or_else(with_plus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_takes_fractions_and_is_cut_to_the_limit() {
        let wait = |text: &str| Params::parse(format!("wait={text}").as_bytes()).wait().ok();
        assert_eq!(wait("0.25"), Some(Duration::from_millis(250)));
        assert_eq!(wait("-0"), Some(Duration::ZERO));
        assert_eq!(wait("1e300"), Some(MAX_WAIT));
        assert_eq!([wait("-1"), wait("NaN"), wait(""), wait("5s")], [None; 4]);
    }

    #[test]
    fn a_time_is_read_as_people_write_it_in_a_url() {
        let midnight = "2030-01-31T00:00:00Z".parse().ok();
        for text in ["2030-01-31", "2030-01-31T01:00:00+01:00", "2030-01-31T01:00:00 01:00"] {
            assert_eq!(time(text), midnight, "{text}");
        }
        assert_eq!(time("2030-01-31T00:00:00"), None);
    }
}
