//! JSON Schema validation, compiled on first use from only the definitions that a schema reaches.

use std::{
    collections::HashMap,
    fmt,
    sync::{LazyLock, OnceLock},
};

use jsonschema::{Draft, PatternCache, ValidationError, Validator, error::ValidationErrorKind as Kind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json, value::RawValue};

use crate::{Release, json::escape_pointer, sample::first_faults};

const MAX_VIOLATIONS: usize = 20;
const MAX_MESSAGE_CHARS: usize = 300;

/// One way in which a document breaks its schema. It never quotes a value, which may be a secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Violation {
    /// Where, as a JSON pointer.
    pub pointer: String,
    /// What is wrong there.
    pub message: String,
}

impl Violation {
    /// A violation at `pointer`.
    pub fn new(pointer: impl Into<String>, message: impl Into<String>) -> Self {
        Self { pointer: pointer.into(), message: message.into() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pointer = if self.pointer.is_empty() { "/" } else { &self.pointer };
        write!(formatter, "{pointer}: {}", self.message)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(crate) struct Schema {
    name: String,
    #[serde(skip)]
    validator: OnceLock<Validator>,
}

impl Schema {
    pub(crate) fn check(&self, release: Release, value: &Value) -> Result<(), Vec<Violation>> {
        let violations = self.violations(release, value, MAX_VIOLATIONS);
        if violations.is_empty() { Ok(()) } else { Err(violations) }
    }

    pub(crate) fn violations(&self, release: Release, value: &Value, max: usize) -> Vec<Violation> {
        let validator = self.validator.get_or_init(|| compile(&self.document(release)));
        if validator.is_valid(value) {
            return Vec::new();
        }
        first_faults(value, |part| {
            let mut violations = Vec::new();
            for error in validator.iter_errors(part).take(max) {
                explain(&error, max, &mut violations);
            }
            violations.dedup();
            violations.truncate(max);
            violations
        })
    }

    /// The schema as one self-contained document.
    pub(crate) fn document(&self, release: Release) -> Value {
        const REFERENCE: &str = "\"#/definitions/";
        let text = release.schemas();
        let all: HashMap<&str, &RawValue> = serde_json::from_str(&text).expect("the built-in schemas parse");
        let mut definitions = Map::new();
        let mut wanted = vec![self.name.as_str()];
        while let Some(name) = wanted.pop() {
            if !definitions.contains_key(name) {
                let source = all[name].get();
                wanted.extend(source.split(REFERENCE).skip(1).filter_map(|rest| rest.split('"').next()));
                definitions.insert(name.into(), serde_json::from_str(source).expect("a raw value parses"));
            }
        }
        let mut document = json!({"allOf": [{"$ref": format!("#/definitions/{}", self.name)}]});
        document["definitions"] = definitions.into();
        document
    }
}

fn compile(document: &Value) -> Validator {
    static PATTERNS: LazyLock<PatternCache> = LazyLock::new(PatternCache::default);
    jsonschema::options()
        .with_draft(Draft::Draft7)
        .should_validate_formats(true)
        .with_pattern_cache(PATTERNS.clone())
        .build(document)
        .expect("the built-in schemas compile")
}

fn explain(error: &ValidationError<'_>, max: usize, out: &mut Vec<Violation>) {
    let at = error.instance_path().as_str();
    let member = |name: &str| format!("{at}/{}", escape_pointer(name));
    match error.kind() {
        // Of several alternatives, the one that came closest is what the author most likely meant.
        Kind::AnyOf { context } | Kind::OneOfNotValid { context } if !context.is_empty() => {
            let distance = |errors: &&Vec<ValidationError<'_>>| {
                let wrong_arm = errors.iter().any(|error| match error.kind() {
                    Kind::Constant { .. } => true,
                    Kind::Type { .. } | Kind::Not { .. } => error.instance_path().as_str() == at,
                    _ => false,
                });
                let is_missing = |error: &&ValidationError<'_>| {
                    matches!(error.kind(), Kind::Required { .. }) && error.instance_path().as_str() == at
                };
                (wrong_arm, errors.iter().filter(is_missing).count(), errors.len())
            };
            for error in context.iter().min_by_key(distance).into_iter().flatten().take(max) {
                explain(error, max, out);
            }
        }
        Kind::Required { property } => {
            out.push(Violation::new(member(property.as_str().unwrap_or_default()), "is required"));
        }
        Kind::AdditionalProperties { unexpected } => {
            out.extend(unexpected.iter().map(|name| Violation::new(member(name), "is not allowed here")));
        }
        _ => {
            let message: String = error.masked().to_string().chars().take(MAX_MESSAGE_CHARS).collect();
            out.push(Violation::new(at, message));
        }
    }
}
