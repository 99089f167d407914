//! `demo`: the whole job on real processes, judged by the seller's own count.

mod stage;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use adcp_ledger_core::{Error, HistoryItem, OperationView, Page, State};
use adcp_ledger_sandbox::{Behaviour, samples};
use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use self::stage::{PATIENCE, Stage};
use super::init::quoted;
use crate::{
    exit::Exit,
    output::{Output, Style, Table, count, state_style},
    signals::Stop,
};

#[derive(clap::Args)]
pub struct Demo {
    /// Leave it running, with the console and something for you to resolve
    #[arg(long)]
    keep: bool,
}

struct Show<'a> {
    stage: &'a mut Stage,
    out: &'a Output,
    scenes: u32,
    /// How much of the current buy's history has been printed.
    told: usize,
}

impl Demo {
    pub async fn run(self, out: &Output) -> anyhow::Result<Exit> {
        if out.json {
            return Err(Error::Config("the demo has no --json".into()).into());
        }
        let (mut stop, mut hangup) = (Stop::catch()?, signal(SignalKind::hangup())?);
        let mut interrupted = async || {
            tokio::select! {
                () = stop.requested() => {}
                _ = hangup.recv() => {}
            }
        };
        out.line("Starting a private PostgreSQL, a sandbox seller and the ledger's three processes.")?;
        let mut stage = Stage::new().await?;
        let mut show = Show { stage: &mut stage, out, scenes: 0, told: 0 };
        let exit = tokio::select! {
            played = show.play(self.keep) => played.map(|()| Exit::Success),
            () = interrupted() => Ok(Exit::Interrupted),
        };
        if self.keep && matches!(exit, Ok(Exit::Success)) {
            interrupted().await;
        }
        stage.kill(|_| true).await;
        exit
    }
}

impl Show<'_> {
    async fn play(&mut self, keep: bool) -> anyhow::Result<()> {
        let started = Instant::now();
        self.stage.open().await?;
        let [api, receiver, worker] = ["api", "receiver", "worker"].map(|role| self.stage.pid(role));
        self.out.line(format_args!(
            "The API is process {api}, the receiver {receiver} and the worker {worker}."
        ))?;

        for (title, seller, behaviour, state) in [
            ("The seller books at once", "daily-news", Behaviour::Sync, State::Completed),
            (
                "The seller answers later, by a signed callback",
                "daily-news",
                Behaviour::Async,
                State::Completed,
            ),
            (
                "The callback never comes, so the worker polls",
                "night-radio",
                Behaviour::Silent,
                State::Completed,
            ),
            ("The seller refuses", "daily-news", Behaviour::Reject, State::Failed),
            (
                "The seller books, and its reply is lost",
                "night-radio",
                Behaviour::LostReply,
                State::Completed,
            ),
        ] {
            let order = self.scene(title, behaviour)?;
            self.put(&order, seller).await?;
            self.conclude(&order, state).await?;
        }
        let order = self.crash().await?;
        self.buy_again(&order).await?;
        self.runaway().await?;
        self.approval().await?;
        self.audit().await?;
        self.out.line(format_args!("\nThat took {:.1} s.", started.elapsed().as_secs_f64()))?;
        if keep {
            return self.leave_work().await;
        }
        Ok(self.out.line(
            "Next: `adcp-ledger demo --keep` opens the console, and `adcp-ledger init` starts your own.",
        )?)
    }

    async fn crash(&mut self) -> anyhow::Result<String> {
        let order =
            self.scene("An agent buys over MCP, and the gateway is killed in mid-buy", Behaviour::Sync)?;
        self.stage.seller.hold_replies();
        let call = tokio::spawn(self.stage.buy_as_agent("night-radio", &order));
        until("the seller to book", || self.stage.seller.purchases(&order) > 0).await?;
        self.narrate(&order).await?;
        let pid = self.stage.pid("api");
        self.stage.kill(|role| role == "api").await;
        call.abort();
        self.aside("SIGKILL", &format!("The seller has booked. Process {pid} dies before it can hear so."))?;
        self.stage.seller.release_replies();
        self.stage.start_api().await?;
        self.conclude(&order, State::Completed).await?;
        Ok(order)
    }

    async fn buy_again(&mut self, order: &str) -> anyhow::Result<()> {
        self.scene("The agent forgets that buy, and plans it again with a new key", Behaviour::Sync)?;
        let response = self.stage.buy_as_agent("night-radio", order).await?;
        let error = &response["adcp_error"];
        ensure!(
            error["details"]["reason"] == "already_ordered",
            "the second plan for {order} got {response}"
        );
        self.aside("gateway", error["message"].as_str().unwrap_or_default())?;
        self.outcome(&self.out.paint(Style::Green, "refused"), order)
    }

    async fn runaway(&mut self) -> anyhow::Result<()> {
        const ORDERS: usize = 20;
        let title = "A runaway agent invents 20 orders of 1,000 USD, under a daily limit of 3,000";
        let (stem, before) = (self.scene(title, Behaviour::Sync)?, self.stage.seller.total_purchases());
        let orders: Vec<_> = (0..ORDERS).map(|n| format!("{stem}-{n}")).collect();
        let responses =
            try_join_all(orders.iter().map(|order| self.stage.buy_as_agent("big-screen", order))).await?;
        let mut refusals = Vec::new();
        for (order, response) in orders.iter().zip(&responses) {
            match &response["adcp_error"] {
                error if error["code"] == "BUDGET_EXCEEDED" => refusals.push(error),
                _ => drop(self.reach(order, State::Completed).await?),
            }
        }
        let bought = self.stage.seller.total_purchases() - before;
        ensure!(bought == 3 && refusals.len() == ORDERS - bought, "the limit let {bought} orders through");
        self.aside("gateway", refusals[0]["message"].as_str().unwrap_or_default())?;
        let refused = self.out.paint(Style::Green, &format!("{} refused (BUDGET_EXCEEDED)", refusals.len()));
        Ok(self.out.line(format_args!("   => {refused}; the seller counts {bought} purchases"))?)
    }

    async fn approval(&mut self) -> anyhow::Result<()> {
        let order = self.scene("An A2A seller pauses until a person approves", Behaviour::Pause)?;
        self.put(&order, "city-screens").await?;
        self.reach(&order, State::InputRequired).await?;
        self.narrate(&order).await?;
        let pause =
            self.stage.ask(Method::POST, &format!("operations/{order}/pause"), Some(json!({}))).await?;
        self.aside("person", &format!("Reads {}, and approves.", pause["question"]))?;
        let answer = json!({"token": pause["token"], "input": {"context": {"approved": true}}});
        self.stage.ask(Method::POST, &format!("operations/{order}/resume"), Some(answer)).await?;
        self.conclude(&order, State::Completed).await
    }

    /// Compares three independent records: the ledger's, the seller's and the sink's.
    async fn audit(&self) -> anyhow::Result<()> {
        let page: Page = serde_json::from_value(self.stage.ask(Method::GET, "operations", None).await?)?;
        let outcomes: BTreeMap<_, _> =
            page.items.iter().map(|it| (it.id.clone(), it.state.clone())).collect();
        let ours: BTreeSet<_> = page.items.iter().filter_map(|it| it.media_buy_id.clone()).collect();
        let completed = page.items.iter().filter(|it| it.is(State::Completed)).count();
        let theirs: BTreeSet<_> =
            self.stage.seller.audit().into_values().flat_map(|it| it.media_buy_ids).collect();
        // Delivery is at least once, so a consumer counts each event id once.
        let settlements = || -> BTreeMap<String, (String, String)> {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let events = self.stage.sink.events().into_iter().map(|received| received.json);
            events
                .filter(|event| event["type"] == "adcp.operation.settled")
                .map(|event| (text(&event["id"]), (text(&event["subject"]), text(&event["data"]["state"]))))
                .collect()
        };
        drop(until("the events", || settlements().len() >= outcomes.len()).await);
        let published: Vec<_> = settlements().into_values().collect();

        self.out.line(format_args!("\n{}", self.out.paint(Style::Bold, "The count")))?;
        let mut table = Table::default();
        table.field("   ledger", Some(format!("{} settled, {completed} of them completed", outcomes.len())));
        table.field("   seller", Some(count(theirs.len() as u64, "purchase")));
        table.field("   sink", Some(count(published.len() as u64, "settlement event")));
        table.print(self.out)?;
        ensure!(
            ours == theirs && completed == theirs.len(),
            "the seller's buys are {theirs:?}, but the ledger's are {ours:?}"
        );
        let agrees = published.len() == outcomes.len() && BTreeMap::from_iter(published) == outcomes;
        ensure!(agrees, "the sink's events are not one for each of the ledger's outcomes");
        let verdict = "They agree: nothing was bought twice, and nothing was lost.";
        Ok(self.out.line(format_args!("   {}", self.out.paint(Style::Green, verdict)))?)
    }

    async fn leave_work(&mut self) -> anyhow::Result<()> {
        let (stuck, paused) =
            (Behaviour::Drop.order(self.scenes + 1), Behaviour::Pause.order(self.scenes + 2));
        self.put(&stuck, "old-weekly").await?;
        self.put(&paused, "city-screens").await?;
        self.reach(&stuck, State::NeedsReview).await?;
        self.reach(&paused, State::InputRequired).await?;
        self.out.line(format_args!(
            "\nTwo buys now wait for you. {stuck} lost its connection to a seller that cannot be sent\n\
             anything twice, and needs a review. {paused} needs an approval.\n"
        ))?;
        let mut table = Table::default();
        table.field("   console", Some(format!("{}/console", self.stage.api_url)));
        table.field("   token", Some(&self.stage.token));
        table.field(
            "   commands",
            Some(format!("adcp-ledger --config {} list", quoted(&self.stage.config_path()))),
        );
        table.print(self.out)?;
        Ok(self.out.line("\nCtrl-C stops everything and removes the data.")?)
    }

    /// Starts a scene, and returns the order that makes the seller play it.
    fn scene(&mut self, title: &str, behaviour: Behaviour) -> anyhow::Result<String> {
        (self.scenes, self.told) = (self.scenes + 1, 0);
        self.out
            .line(format_args!("\n{}", self.out.paint(Style::Bold, &format!("{}. {title}", self.scenes))))?;
        Ok(behaviour.order(self.scenes))
    }

    async fn put(&self, order: &str, seller: &str) -> anyhow::Result<()> {
        self.stage
            .ask(Method::PUT, &format!("operations/{order}"), Some(operation(order, seller)))
            .await
            .map(drop)
    }

    /// Where the API has an order's operation, whose id the gateway may have chosen.
    async fn path(&self, order: &str) -> anyhow::Result<String> {
        let page =
            self.stage.ask(Method::GET, &format!("operations?purchase_order_ref={order}"), None).await?;
        Ok(format!("operations/{}", page["items"][0]["id"].as_str().context("the order has no operation")?))
    }

    async fn reach(&self, order: &str, state: State) -> anyhow::Result<OperationView> {
        let path = format!("{}?wait={}", self.path(order).await?, PATIENCE.as_secs() / 2);
        let operation: OperationView =
            serde_json::from_value(self.stage.ask(Method::GET, &path, None).await?)?;
        ensure!(operation.is(state), "{order} is {}, not {state}", operation.state);
        Ok(operation)
    }

    async fn conclude(&mut self, order: &str, state: State) -> anyhow::Result<()> {
        let operation = self.reach(order, state).await?;
        self.narrate(order).await?;
        let detail = operation
            .media_buy_id
            .or(operation.error.map(|error| error.code().into()))
            .context("no result")?;
        self.outcome(
            &format!("{} ({detail})", self.out.paint(state_style(state.as_str()), state.as_str())),
            order,
        )
    }

    /// Prints what is new in the ledger's own history of a buy.
    async fn narrate(&mut self, order: &str) -> anyhow::Result<()> {
        let path = format!("{}/history", self.path(order).await?);
        let mut history = self.stage.ask(Method::GET, &path, None).await?;
        let items: Vec<HistoryItem> = serde_json::from_value(history["items"].take())?;
        for item in items.iter().skip(self.told).filter(|item| item.kind != "staged") {
            let source = self.out.paint(Style::Dim, &format!("{:9}", item.source));
            self.out.line(format_args!("   {source} {}", self.out.paint(Style::Plain, &item.note)))?;
        }
        self.told = items.len();
        Ok(())
    }

    fn aside(&self, who: &str, what: &str) -> anyhow::Result<()> {
        Ok(self.out.line(format_args!("   {}", self.out.paint(Style::Yellow, &format!("{who:9} {what}"))))?)
    }

    fn outcome(&self, outcome: &str, order: &str) -> anyhow::Result<()> {
        let purchases = count(self.stage.seller.purchases(order) as u64, "purchase");
        Ok(self.out.line(format_args!("   => {outcome}; the seller counts {purchases}"))?)
    }
}

fn operation(order: &str, seller: &str) -> Value {
    json!({"seller": seller, "natural_key": order, "request": samples::buy(order)})
}

async fn until(what: &str, holds: impl Fn() -> bool) -> anyhow::Result<()> {
    let started = Instant::now();
    while !holds() {
        ensure!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}
