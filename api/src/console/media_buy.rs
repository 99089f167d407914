//! One media buy: its spend against its budget and flight, its writes in order, and stopping it.

use std::time::Duration;

use adcp_ledger_core::{MediaBuy, MediaBuyWrite, Role, State, Stop, Totals};
use axum::{body::Body, response::Response};
use jiff::Timestamp;
use maud::{Markup, html};

use super::{
    layout::{Failure, Page},
    media_buys::{freshness, money, overspend, spend, status, tone},
    parts::{
        Notice, OPERATIONS, card, facts, link, media_buy_link, meter, number, operation_link, relative,
        seconds_between, table, utc,
    },
    session::Visit,
    words::{self, state_pill},
};
use crate::{problem::Problem, query::Steps};

/// How long a stop is waited for, so that the next page can usually say how it went.
const PATIENCE: Duration = Duration::from_secs(5);

/// The words for one way to stop a buy.
struct Stopping {
    stop: Stop,
    name: &'static str,
    label: &'static str,
    question: &'static str,
    consequence: &'static str,
    /// The buy's status afterwards.
    status: &'static str,
}

const STOPS: [Stopping; 2] = [
    Stopping {
        stop: Stop::Pause,
        name: "pause",
        label: "Pause it",
        question: "Pause this media buy?",
        consequence: "The seller stops delivering it. Your agent can start it again.",
        status: "paused",
    },
    Stopping {
        stop: Stop::Cancel,
        name: "cancel",
        label: "Cancel it for good",
        question: "Cancel this media buy for good?",
        consequence: "It cannot be started again, and the seller may charge a cancellation fee.",
        status: "canceled",
    },
];

impl Stopping {
    fn named(name: Option<&str>) -> Option<&'static Self> {
        STOPS.iter().find(|it| Some(it.name) == name)
    }

    fn is_offered(&self, visit: &Visit, buy: &MediaBuy) -> bool {
        let is_over = matches!(buy.status.as_deref(), Some("completed" | "canceled" | "rejected"));
        visit.is(Role::Buyer) && !is_over && buy.status.as_deref() != Some(self.status)
    }

    fn style(&self) -> &'static str {
        if self.stop == Stop::Cancel { "danger" } else { "primary" }
    }
}

type Names = Steps<(String, String, String)>;

fn address(buy: &MediaBuy) -> String {
    media_buy_link(&buy.tenant, &buy.seller, &buy.media_buy_id)
}

pub(super) async fn page(visit: Visit, names: Result<Names, Problem>) -> Page {
    let Steps((tenant, seller, id)) = names?;
    let buy = visit.app.ledger.media_buy(&visit.caller(&tenant)?, &seller, &id).await?;
    if let Some(stopping) =
        Stopping::named(visit.param("do").as_deref()).filter(|it| it.is_offered(&visit, &buy))
    {
        return Ok(ask(&visit, &buy, stopping));
    }
    let all_writes = link(OPERATIONS, [("media_buy_id", &*id), ("seller", &seller), ("tenant", &tenant)]);
    let more = html! { @if buy.has_earlier_writes { a href=(all_writes) { "See earlier ones too" } } };
    let content = html! {
        section.verdict.(tone(&buy)) {
            .answer {
                p.about { strong.id { (id) } " " (status(&buy)) }
                h1 { (headline(&buy)) }
                @if let Some(error) = &buy.last_error { blockquote { cite { "These figures may be out of date" } (error) } }
                .buttons {
                    @for it in STOPS.iter().filter(|it| it.is_offered(&visit, &buy)) {
                        a.button.(it.style()) href=(link(&address(&buy), [("do", it.name)])) { (it.label) "…" }
                    }
                }
            }
            (delivery(&buy))
        }
        .columns {
            (card("Writes", more, table(["Write", "State", "By", "#Ordered"], buy.writes.iter().map(|it| write_row(&buy, it)))))
            (card("Details", html! {}, details(&buy)))
        }
    };
    let is_changing = buy.writes.iter().any(|it| it.settled_at.is_none());
    Ok(visit.live_page(&id, if is_changing { Some(5) } else { (!buy.ended).then_some(60) }, content))
}

fn headline(buy: &MediaBuy) -> String {
    match (overspend(buy), buy.status.as_deref()) {
        (Some(over), _) => format!("It has spent {} more than its budget.", money(buy, over)),
        (_, Some("active")) if buy.last_error.is_some() => "It was running when the seller last said.".into(),
        (_, Some("active")) => "It is running.".into(),
        (_, Some("pending_creatives")) => "It is waiting for its creatives.".into(),
        (_, Some("pending_start")) => "It has not started yet.".into(),
        (_, Some("completed")) => "It has finished.".into(),
        (_, Some(status)) => format!("It is {status}."),
        (_, None) => "The seller has not said how it stands.".into(),
    }
}

fn delivery(buy: &MediaBuy) -> Markup {
    let flight = buy.start_time.zip(buy.end_time).map(|(start, end)| {
        let share = seconds_between(start, Timestamp::now()) as f64 / seconds_between(start, end).max(1) as f64;
        html! { span.n { (start.strftime("%Y-%m-%d")) } " to " span.n { (end.strftime("%Y-%m-%d")) } (meter("plain", share)) small { (format!("{:.0}%", 100.0 * share.min(1.0))) " of it has passed" } }
    });
    html! {
        aside.order aria-label="Delivery" {
            p.hint { "Budget" }
            p.amount { @match buy.budget { Some(budget) => (money(buy, budget)), None => "Not known" } }
            (facts([
                (if buy.totals == Some(Totals::Final) { "Final spend" } else { "Spent so far" }, Some(spend(buy))),
                ("Flight", flight.or_else(|| buy.end_time.map(|end| html! { "Until " (utc(end)) }))),
                ("Impressions", buy.impressions.map(|count| html! { (number(count)) })),
                ("Seller", Some(html! { (buy.seller) })),
            ]))
        }
    }
}

fn write_row(buy: &MediaBuy, write: &MediaBuyWrite) -> [Markup; 4] {
    let what = if write.id == buy.operation_id {
        "The purchase"
    } else {
        write.summary.as_deref().unwrap_or(&write.tool)
    };
    [
        html! { a.id href=(operation_link(&buy.tenant, &write.id)) { (super::parts::capitalized(what)) } small.id { (write.id) } },
        html! { (state_pill(&write.state)) @if let Some(reason) = write.reason_code { small { (words::reason(reason).0) } } },
        html! { (write.principal) },
        relative(write.created_at),
    ]
}

fn details(buy: &MediaBuy) -> Markup {
    let packages = html! { ul.lines { @for it in &buy.packages { li { span.id { (it.package_id) } " " span.n { (money(buy, it.budget)) } } } } };
    facts([
        ("Tenant", Some(html! { (buy.tenant) })),
        ("Account", buy.account.as_ref().and_then(|it| it["account_id"].as_str()).map(|id| html! { (id) })),
        ("Packages", (!buy.packages.is_empty()).then_some(packages)),
        ("Revision", buy.revision.map(|revision| html! { (revision) })),
        ("Checked", Some(freshness(buy))),
        ("Next check", buy.next_due_at.map(relative)),
    ])
}

fn ask(visit: &Visit, buy: &MediaBuy, stopping: &Stopping) -> Response {
    let content = html! {
        section.verdict.plain.asking {
            form.answer method="post" action=(address(buy)) {
                p.about { strong.id { (buy.media_buy_id) } " " (status(buy)) }
                h1 { (stopping.question) }
                p.lead { (stopping.consequence) }
                (visit.csrf_field())
                input type="hidden" name="action" value=(stopping.name);
                input type="hidden" name="seen" value=[buy.writes.last().map(|it| &it.id)];
                .buttons { button.solid.(stopping.style()) { (stopping.label) } a.button href=(address(buy)) { "Go back" } }
            }
            (delivery(buy))
        }
    };
    visit.page(stopping.question, content)
}

pub(super) async fn stop(visit: Visit, Steps((tenant, seller, id)): Names, body: Body) -> Page {
    let (ledger, caller, form) = (&visit.app.ledger, visit.caller(&tenant)?, visit.form(body).await?);
    caller.require(Role::Buyer)?;
    let stopping = Stopping::named(form.get("action")).ok_or_else(Failure::no_such_page)?;
    let buy = ledger.media_buy(&caller, &seller, &id).await?;
    // A form that is sent twice follows the stop that it has made already, if nothing has come after that.
    let repeat = buy.writes.last().filter(|last| {
        form.get("seen").is_some_and(|seen| seen != last.id)
            && last.principal == caller.principal
            && last.summary.as_deref() == Some(stopping.name)
    });
    let operation = match repeat {
        Some(write) => ledger.wait(&caller, &write.id, PATIENCE).await?,
        None => ledger.stop(&caller, &seller, &id, stopping.stop, PATIENCE).await?,
    };
    let error = operation.error.as_ref().map_or("", |error| error.message());
    let notice = match operation.settled {
        true if operation.is(State::Completed) => {
            Notice::new("good", format!("The seller has confirmed that it is {}.", stopping.status))
        }
        true => Notice::new("bad", format!("The seller did not {} it. {error}", stopping.name)),
        false => Notice::new(
            "warn",
            format!("The seller has not confirmed it, so it may still be running. {error}"),
        ),
    };
    Ok(visit.redirect(&address(&buy), &notice))
}
