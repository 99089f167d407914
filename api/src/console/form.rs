//! What was typed into a form, and what is wrong with it, so that a refusal loses nothing and stands beside its field.

use adcp_ledger_core::Error;
use axum::http::{HeaderMap, StatusCode};
use maud::{Markup, html};

use super::parts::sentence;
use crate::problem::Problem;

const MAX_FIELDS: usize = 32;

#[derive(Default)]
pub(super) struct Form {
    values: Vec<(String, String)>,
    /// By field.
    errors: Vec<(String, String)>,
}

impl Form {
    pub(super) fn read(encoded: &[u8]) -> Self {
        let tidy = |(name, value): (String, String)| (name, value.trim().replace("\r\n", "\n"));
        let values = url::form_urlencoded::parse(encoded).into_owned().take(MAX_FIELDS).map(tidy);
        Self { values: values.filter(|(_, value)| !value.is_empty()).collect(), errors: Vec::new() }
    }

    /// Refuses a form that the browser says is from another site, or whose token is not genuine.
    pub(super) fn if_ours(
        self,
        request: &HeaderMap,
        is_genuine: impl FnOnce(&str) -> bool,
    ) -> Result<Self, Problem> {
        let is_same_origin = request.get("sec-fetch-site").is_none_or(|site| site == "same-origin");
        if is_same_origin && self.get("csrf").is_some_and(is_genuine) {
            return Ok(self);
        }
        let why = "nothing was done: the form is from another site, or from before someone else logged in here. \
                   Reload its page and try again";
        Err(Problem::new(StatusCode::FORBIDDEN, "forged_form", why))
    }

    /// A field that is not blank.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.values.iter().find(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn refuse(&mut self, name: &str, why: impl Into<String>) {
        self.errors.push((name.into(), why.into()));
    }

    /// Puts the ledger's objections beside their fields. Returns whether there were any.
    pub(super) fn take_objections(&mut self, error: &Error) -> bool {
        let Error::Invalid(violations) = error else { return false };
        for violation in violations {
            let mut steps = violation.pointer.trim_start_matches('/').splitn(2, '/');
            let (name, within) = (steps.next().unwrap_or_default(), steps.next());
            let subject = within.map_or("this".into(), |path| format!("the member {path}"));
            self.refuse(name, sentence(&format!("{subject} {}", violation.message)));
        }
        true
    }

    pub(super) fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    pub(super) fn errors(&self, name: &str) -> Markup {
        html! { @for (_, why) in self.errors.iter().filter(|(field, _)| field == name) { span.error role="alert" { (why) } } }
    }

    /// A control under its label, with its errors.
    pub(super) fn field(&self, name: &str, label: &str, hint: &str, control: Markup) -> Markup {
        html! {
            .field {
                label { (label) @if !hint.is_empty() { " " small { (hint) } } (control) }
                (self.errors(name))
            }
        }
    }

    pub(super) fn input(&self, name: &str, label: &str, hint: &str) -> Markup {
        self.field(name, label, hint, html! { input name=(name) value=[self.get(name)] autocomplete="off"; })
    }

    pub(super) fn note(&self, hint: &str, is_required: bool) -> Markup {
        let text = self.get("note").unwrap_or_default();
        self.field(
            "note",
            "Note",
            hint,
            html! { textarea name="note" rows="2" required[is_required] { (text) } },
        )
    }

    /// A choice among values, each with its words. The first entry, `none`, stands for no choice.
    pub(super) fn select<'a>(
        &'a self,
        name: &str,
        label: &str,
        none: &str,
        choices: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Markup {
        let (mut choices, chosen) = (Vec::from_iter(choices), self.get(name));
        // A value that came in a link must stay in force when the form is sent again.
        let unlisted = chosen.filter(|chosen| choices.iter().all(|(value, _)| value != chosen));
        choices.extend(unlisted.map(|value| (value, value)));
        let control = html! {
            select name=(name) {
                option value="" { (none) }
                @for (value, words) in choices { option value=(value) selected[chosen == Some(value)] { (words) } }
            }
        };
        self.field(name, label, "", control)
    }

    pub(super) fn hidden(&self, name: &str) -> Markup {
        html! { @if let Some(value) = self.get(name) { input type="hidden" name=(name) value=(value); } }
    }
}

/// Values that are their own words.
pub(super) fn as_they_are(values: &[String]) -> impl Iterator<Item = (&str, &str)> {
    values.iter().map(|value| (value.as_str(), value.as_str()))
}
