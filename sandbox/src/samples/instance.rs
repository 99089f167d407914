//! The smallest instance of a schema: required members only, and the first of any alternatives.
//!
//! It knows as much of JSON Schema as AdCP's write tools need, and a test holds it to every one of them.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::goods::{BRAND, FAR_FUTURE, items};

/// An instance of a self-contained `document` that also meets `extra`.
pub(super) fn minimal(document: &Value, extra: &Value) -> Value {
    Generator { definitions: &document["definitions"] }.instance(vec![document, extra])
}

struct Generator<'a> {
    definitions: &'a Value,
}

/// Schemas that must all hold, with references and combinators already opened.
struct Constraints<'a>(Vec<&'a Value>);

impl<'a> Generator<'a> {
    fn instance(&self, schemas: Vec<&'a Value>) -> Value {
        let mut all = Constraints(Vec::new());
        self.open(&schemas, &mut all);
        if let Some(value) = all.fixed() {
            return value.clone();
        }
        let kind = all.each("type").find_map(|kind| kind.as_str().or(kind[0].as_str()));
        match kind {
            Some("object") => self.object(all),
            None if all.each("properties").chain(all.each("required")).next().is_some() => self.object(all),
            Some("array") => vec![self.instance(all.each("items").collect()); all.least("minItems")].into(),
            Some("integer" | "number") => all.number(),
            Some("boolean") => true.into(),
            Some("null") => Value::Null,
            _ => all.string().into(),
        }
    }

    /// Alternatives are chosen last, when the most is known about what they must agree with.
    fn open(&self, schemas: &[&'a Value], all: &mut Constraints<'a>) {
        let start = all.0.len();
        schemas.iter().for_each(|schema| self.flatten(schema, all));
        let choices = all.0[start..].iter().flat_map(|schema| [&schema["oneOf"], &schema["anyOf"]]);
        for arms in choices.collect::<Vec<_>>() {
            let fits = |arm: &&'a Value| {
                let mut with_arm = Constraints(all.0.clone());
                self.flatten(arm, &mut with_arm);
                with_arm.constants_agree()
            };
            if let Some(arm) = items(arms).iter().find(fits) {
                self.open(&[arm], all);
            }
        }
    }

    fn flatten(&self, schema: &'a Value, all: &mut Constraints<'a>) {
        all.0.push(schema);
        let name = schema["$ref"].as_str().and_then(|path| path.strip_prefix("#/definitions/"));
        let parts = name.map(|name| &self.definitions[name]).into_iter().chain(items(&schema["allOf"]));
        parts.for_each(|part| self.flatten(part, all));
    }

    fn required_members(&self, all: &Constraints<'a>) -> Map<String, Value> {
        let required = all.each("required").flat_map(items).filter_map(Value::as_str);
        let declared = all.each("properties").filter_map(Value::as_object).flat_map(Map::keys);
        let filler = declared.take(all.each("minProperties").count().min(1)).map(String::as_str);
        let required = required.chain(filler);
        let dependent = all.each("dependencies").flat_map(|by| required.clone().flat_map(|n| items(&by[n])));
        let members = required.clone().chain(dependent.filter_map(Value::as_str)).map(|name| {
            let schemas = all.each("properties").filter_map(|properties| properties.get(name));
            (name.to_owned(), self.instance(schemas.collect()))
        });
        members.collect()
    }

    /// A branch of a condition can require more members, which can decide further conditions.
    fn object(&self, mut all: Constraints<'a>) -> Value {
        let mut decided = 0;
        loop {
            let object = self.required_members(&all);
            let Some(offset) = all.0[decided..].iter().position(|schema| schema.get("if").is_some()) else {
                return object.into();
            };
            let condition = all.0[decided + offset];
            decided += offset + 1;
            self.open(
                &[&condition[if holds(&condition["if"], &object.into()) { "then" } else { "else" }]],
                &mut all,
            );
        }
    }
}

fn holds(condition: &Value, value: &Value) -> bool {
    condition.as_object().into_iter().flatten().all(|(keyword, operand)| match keyword.as_str() {
        "const" => operand == value,
        "enum" => items(operand).contains(value),
        "required" => items(operand).iter().filter_map(Value::as_str).all(|name| value.get(name).is_some()),
        "properties" => {
            let mut properties = operand.as_object().into_iter().flatten();
            properties.all(|(name, schema)| value.get(name).is_none_or(|member| holds(schema, member)))
        }
        "contains" => items(value).iter().any(|item| holds(operand, item)),
        "allOf" => items(operand).iter().all(|part| holds(part, value)),
        "anyOf" | "oneOf" => items(operand).iter().any(|part| holds(part, value)),
        "not" => !holds(operand, value),
        _ => true,
    })
}

impl<'a> Constraints<'a> {
    fn each(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> + Clone {
        self.0.iter().filter_map(move |schema| schema.get(keyword))
    }

    /// A lower bound, and never below one: an empty list or text makes a poor sample.
    fn least(&self, keyword: &'static str) -> usize {
        self.each(keyword).filter_map(Value::as_u64).fold(1, u64::max) as usize
    }

    fn fixed(&self) -> Option<&'a Value> {
        let allowed = |value: &&Value| {
            self.each("enum").all(|list| items(list).contains(value))
                && self.each("not").all(|banned| !holds(banned, value))
                && *value != "submitted"
        };
        let listed = || self.each("enum").flat_map(items).find(allowed);
        self.each("const").next().or_else(listed)
    }

    fn constants_agree(&self) -> bool {
        let members = self.each("properties").filter_map(Value::as_object).flatten();
        let mut constants = members.filter_map(|(name, schema)| Some((name, schema.get("const")?)));
        let mut seen = HashMap::new();
        constants.all(|(name, value)| *seen.entry(name).or_insert(value) == value)
    }

    fn number(&self) -> Value {
        let ceiling = self.each("maximum").filter_map(Value::as_u64).min().unwrap_or(u64::MAX);
        json!((self.least("minimum") as u64).min(ceiling))
    }

    fn string(&self) -> String {
        let pattern = self.each("pattern").find_map(Value::as_str).unwrap_or_default();
        let has = |part| pattern.contains(part);
        match self.each("format").find_map(Value::as_str) {
            Some("date-time") => FAR_FUTURE.into(),
            Some("date") => FAR_FUTURE[..10].into(),
            Some("email") => format!("buyer@{BRAND}"),
            Some("uri") => format!("https://{BRAND}/sample"),
            _ if has("^https") => format!("https://{BRAND}/sample"),
            _ if has("{64}") || has("{43}") => {
                let prefix = if has("sha256:") { "sha256:" } else { "" };
                format!("{prefix}{}", "0".repeat(if has("{64}") { 64 } else { 43 }))
            }
            _ if has("[1-9][0-9]*") => "1".into(),
            _ if has("[A-Z]{3}") => "USD".into(),
            _ if has("[A-Z]{2}") => "US".into(),
            _ if has(r"(\.[a-z0-9]") => BRAND.into(),
            _ => format!("{:0<1$}", "sample", self.least("minLength").max(if has("{16,") { 16 } else { 0 })),
        }
    }
}
