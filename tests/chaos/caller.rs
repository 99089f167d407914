//! A buying agent with one order. It repeats a call until it is acknowledged, never after, and notes what it is told.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use adcp_ledger_sandbox::samples;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{sync::OwnedSemaphorePermit, time::sleep};

use crate::{
    plan::{Change, Instruction, LIMITED, Order, SELLERS},
    support::process::Api,
};

const RETRY: Duration = Duration::from_millis(200);

/// What one caller has heard.
#[derive(Clone)]
pub struct Told {
    pub order: Order,
    /// The id under which the order was acknowledged.
    pub id: Option<String>,
    /// Whether the order was refused at the limit.
    pub refused: bool,
    /// The answer to each change that has had one: acknowledged, or else refused at the limit.
    pub changes: Vec<bool>,
    /// The operation, each time that it was shown as settled.
    pub settlements: Vec<Value>,
    /// The pauses whose answers were acknowledged.
    pub answered: Vec<u64>,
    /// Answers that no sound ledger gives.
    pub surprises: Vec<String>,
}

pub struct Caller {
    api: Api,
    order: Order,
    told: Arc<Mutex<Told>>,
}

impl Caller {
    pub fn new(api: Api, order: Order) -> Self {
        let told = Told {
            order: order.clone(),
            id: None,
            refused: false,
            changes: vec![],
            settlements: vec![],
            answered: vec![],
            surprises: vec![],
        };
        Self { api, order, told: Arc::new(Mutex::new(told)) }
    }

    pub fn told(&self) -> Arc<Mutex<Told>> {
        self.told.clone()
    }

    pub async fn run(self, place: OwnedSemaphorePermit) {
        let id = self.stage().await;
        drop(place);
        let Order { waits, changes, .. } = &self.order;
        let Some(id) = id.filter(|_| *waits || self.order.pauses() || !changes.is_empty()) else { return };
        let outcome = self.follow(&format!("/v1/operations/{id}")).await;
        if let Some(buy) = outcome["media_buy_id"].as_str() {
            for change in changes {
                self.change(buy, change).await;
            }
        }
    }

    /// The answer, unless there was none or it said to try again.
    async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Option<(u16, Value)> {
        let Some((status, answer)) = self.api.call(method, path, body).await.ok().filter(|it| it.0 != 503)
        else {
            sleep(RETRY).await;
            return None;
        };
        if answer["settled"] == true && answer["natural_key"] == self.order.name {
            self.told.lock().unwrap().settlements.push(answer.clone());
        }
        Some((status, answer))
    }

    fn surprise(&self, what: &str, answer: impl std::fmt::Debug) {
        self.told.lock().unwrap().surprises.push(format!("{what}: {answer:?}"));
    }

    fn body(&self, tool: &str, natural_key: &str, mut request: Value) -> Value {
        request["account"] = json!({"account_id": format!("acct-{}", self.order.account)});
        json!({"seller": SELLERS[self.order.seller], "tool": tool, "natural_key": natural_key, "request": request})
    }

    fn is_at_limit(&self, (status, problem): &(u16, Value)) -> bool {
        *status == 409 && problem["code"] == "limit_exceeded" && self.order.tenant == LIMITED
    }

    async fn change(&self, buy: &str, Change { name, instruction }: &Change) {
        let mut request = match instruction {
            Instruction::Budget(amount) => {
                json!({"packages": [{"package_id": format!("{buy}.0"), "budget": amount}]})
            }
            Instruction::Pause => json!({"paused": true}),
            Instruction::Resume => json!({"paused": false}),
        };
        (request["media_buy_id"], request["context"]) = (buy.into(), json!({"sandbox": name}));
        let body = self.body("update_media_buy", name, request);
        let accepted = loop {
            match self.call(Method::PUT, &format!("/v1/operations/{name}"), Some(&body)).await {
                Some((200 | 201, _)) => break true,
                Some(answer) if self.is_at_limit(&answer) => break false,
                Some(answer) => {
                    self.surprise("staging a change", answer);
                    break false;
                }
                None => {}
            }
        };
        self.told.lock().unwrap().changes.push(accepted);
    }

    async fn stage(&self) -> Option<String> {
        let Order { name, seller, waits, plans_again, budget, .. } = &self.order;
        let (tool, mut request, lines) = match SELLERS[*seller] {
            "careless" => ("create_media_buy", samples::create_media_buy(name), "packages"),
            _ => ("buy_products", samples::buy(name), "purchases"),
        };
        request[lines][0]["budget"] = (*budget).into();
        let body = self.body(tool, name, request);
        let mut ids = [name.clone(), format!("{name}.again")];
        loop {
            let path = format!("/v1/operations/{}?wait={}", ids[0], u8::from(*waits));
            match self.call(Method::PUT, &path, Some(&body)).await {
                Some((200 | 201, _)) => {
                    return Some(self.told.lock().unwrap().id.insert(ids[0].clone()).clone());
                }
                Some((409, problem)) if *plans_again && problem["code"] == "natural_key_held" => {
                    ids.reverse()
                }
                Some(answer) if self.is_at_limit(&answer) => {
                    self.told.lock().unwrap().refused = true;
                    return None;
                }
                None if *plans_again => ids.reverse(),
                None => {}
                Some(answer) => {
                    self.surprise("staging", answer);
                    return None;
                }
            }
        }
    }

    /// Waits for the outcome, and answers each pause on the way.
    async fn follow(&self, path: &str) -> Value {
        loop {
            match self.call(Method::GET, &format!("{path}?wait=5"), None).await {
                Some((200, operation)) if operation["settled"] == true => return operation,
                Some((200, operation)) if operation["pause"]["resumable"] == true => self.answer(path).await,
                Some((200, _)) => sleep(10 * RETRY).await,
                Some(answer) => {
                    self.surprise("fetching an acknowledged operation", answer);
                    return Value::Null;
                }
                None => {}
            }
        }
    }

    async fn answer(&self, path: &str) {
        let Some((200, pause)) = self.call(Method::POST, &format!("{path}/pause"), Some(&json!({}))).await
        else {
            return;
        };
        let generation = pause["generation"].as_u64().unwrap();
        if self.told.lock().unwrap().answered.contains(&generation) {
            self.surprise("an acknowledged answer is asked for again, in pause", generation);
        }
        let body = json!({"token": pause["token"], "input": {"ext": {"approval": generation}}});
        match self.call(Method::POST, &format!("{path}/resume"), Some(&body)).await {
            Some((202, _)) => self.told.lock().unwrap().answered.push(generation),
            // An earlier try that got no answer may have been stored since.
            Some((409, _)) | None => {}
            Some(answer) => self.surprise("resuming", answer),
        }
    }
}
