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
    plan::{Order, SELLERS},
    support::process::Api,
};

const RETRY: Duration = Duration::from_millis(200);

/// What one caller has heard.
#[derive(Clone)]
pub struct Told {
    pub order: Order,
    /// The id under which the order was acknowledged.
    pub id: Option<String>,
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
        let told =
            Told { order: order.clone(), id: None, settlements: vec![], answered: vec![], surprises: vec![] };
        Self { api, order, told: Arc::new(Mutex::new(told)) }
    }

    pub fn told(&self) -> Arc<Mutex<Told>> {
        self.told.clone()
    }

    pub async fn run(self, place: OwnedSemaphorePermit) {
        let id = self.stage().await;
        drop(place);
        if let Some(id) = id.filter(|_| self.order.waits || self.order.pauses()) {
            self.follow(&format!("/v1/operations/{id}")).await;
        }
    }

    /// The answer, unless there was none or it said to try again.
    async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Option<(u16, Value)> {
        let Some((status, answer)) = self.api.call(method, path, body).await.ok().filter(|it| it.0 != 503)
        else {
            sleep(RETRY).await;
            return None;
        };
        if answer["settled"] == true {
            self.told.lock().unwrap().settlements.push(answer.clone());
        }
        Some((status, answer))
    }

    fn surprise(&self, what: &str, answer: impl std::fmt::Debug) {
        self.told.lock().unwrap().surprises.push(format!("{what}: {answer:?}"));
    }

    async fn stage(&self) -> Option<String> {
        let Order { name, seller, account, waits, plans_again, .. } = &self.order;
        let mut request = samples::buy(name);
        request["account"]["account_id"] = format!("acct-{account}").into();
        let body = json!({"seller": SELLERS[*seller], "natural_key": name, "request": request});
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
    async fn follow(&self, path: &str) {
        loop {
            match self.call(Method::GET, &format!("{path}?wait=5"), None).await {
                Some((200, operation)) if operation["settled"] == true => return,
                Some((200, operation)) if operation["pause"]["resumable"] == true => self.answer(path).await,
                Some((200, _)) => sleep(10 * RETRY).await,
                Some(answer) => return self.surprise("fetching an acknowledged operation", answer),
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
