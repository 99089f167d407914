//! The console, through its forms and in a real browser.

mod browser;

use adcp_ledger_core::{NewOperation, Principal, Reason, Role, State, Tenants};
use reqwest::{Method, RequestBuilder};

use crate::support::{
    Setup, World,
    api::{Answer, Api, send},
    eventually,
};

async fn hold(world: &World, id: &str, mut new: NewOperation) {
    new.hold = true;
    world.ledger.stage(&world.buyer, id, new).await.unwrap();
}

/// What a browser keeps between pages.
#[derive(Clone)]
pub struct Visitor {
    api: Api,
    cookie: String,
    csrf: String,
}

fn cookie_of(answer: &Answer) -> String {
    answer.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap().into()
}

fn csrf_of(page: &Answer) -> String {
    page.text.split(r#"name="csrf" value=""#).nth(1).unwrap().split('"').next().unwrap().into()
}

#[track_caller]
fn goes_to(answer: &Answer) -> &str {
    assert_eq!(answer.status, 303, "{}", answer.text);
    answer.headers["location"].to_str().unwrap()
}

#[track_caller]
fn shows(answer: &Answer, status: u16, words: &str) {
    assert!(answer.status == status && answer.text.contains(words), "no {words:?} in {answer:?}");
}

impl Visitor {
    async fn at_the_door(api: &Api) -> Self {
        let page = send(api.anonymous(Method::GET, "/console/login")).await;
        Self { api: api.clone(), cookie: cookie_of(&page), csrf: csrf_of(&page) }
    }

    async fn logged_in(api: &Api, who: &str) -> Self {
        Self::with_token(&api.origin, &format!("{who}-token")).await
    }

    pub async fn with_token(origin: &str, token: &str) -> Self {
        let mut visitor = Self::at_the_door(&Api::at(origin.into(), Default::default())).await;
        visitor.cookie = cookie_of(&visitor.post("/login", &[("token", token)]).await);
        visitor.csrf = csrf_of(&visitor.get("").await);
        visitor
    }

    async fn get(&self, path: &str) -> Answer {
        send(self.api.anonymous(Method::GET, &format!("/console{path}")).header("cookie", &self.cookie)).await
    }

    fn form(&self, path: &str, fields: &[(&str, &str)]) -> RequestBuilder {
        let request = self.api.anonymous(Method::POST, &format!("/console{path}"));
        request.header("cookie", &self.cookie).form(&[fields, &[("csrf", &self.csrf)]].concat())
    }

    pub async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Answer {
        send(self.form(path, fields)).await
    }
}

#[tokio::test]
async fn a_session_works_at_any_replica_hides_its_token_and_dies_with_it() {
    let world = World::start().await;
    let (api, replica) = (Api::start(&world).await, Api::start(&world).await);
    let stranger = Visitor::at_the_door(&api).await;
    assert_eq!(
        goes_to(&stranger.get("/events?dead=true").await),
        "/console/login?next=%2Fconsole%2Fevents%3Fdead%3Dtrue"
    );
    shows(&stranger.post("/login", &[("token", "guess")]).await, 403, "No principal has this token.");
    for (next, expected) in [
        ("/console/events", "/console/events"),
        ("//elsewhere.example", "/console"),
        ("/console\r\nx: y", "/console"),
    ] {
        let form = stranger.form("/login", &[("token", " viewer-token\n"), ("next", next)]);
        let answer = send(form.header("origin", "https://ledger.example")).await;
        assert_eq!(goes_to(&answer), expected);
        let cookie = answer.headers["set-cookie"].to_str().unwrap();
        assert!(cookie.ends_with("HttpOnly; SameSite=Lax; Secure") && !cookie.contains("viewer"), "{cookie}");
    }

    let viewer = Visitor { api: replica, ..Visitor::logged_in(&api, "viewer").await };
    let page = viewer.get("").await;
    shows(&page, 200, "Nothing needs a person");
    assert!(page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    assert_eq!(page.headers["cache-control"], "no-store");
    let leaver = Visitor::logged_in(&api, "viewer").await;
    assert_eq!(cookie_of(&leaver.post("/logout", &[]).await), "adcp_ledger_session=");
    assert_eq!(goes_to(&Visitor { api: viewer.api.clone(), ..leaver }.get("").await), "/console/login");
    send(api.anonymous(Method::GET, "/v1/operations").header("cookie", &viewer.cookie)).await.expect(401);

    let rotate = |tokens: &[&str]| {
        let tokens = tokens.iter().map(|token| (*token).into()).collect();
        let viewer = Principal { tokens, ..Principal::new("viewer", Tenants::All, Role::Viewer) };
        world.directory.replace(vec![viewer], Vec::new()).unwrap();
    };
    rotate(&["new-token", "viewer-token"]);
    assert_eq!(viewer.get("").await.status, 200);
    rotate(&["new-token"]);
    assert_eq!(goes_to(&viewer.get("").await), "/console/login");
}

#[tokio::test]
async fn no_form_is_taken_from_another_session_or_site() {
    let world = Setup::default().slow_polls().start().await;
    let api = Api::start(&world).await;
    world.buy("manual-1").await;
    let (operator, other) =
        (Visitor::logged_in(&api, "operator").await, Visitor::logged_in(&api, "operator").await);
    let stranger = Visitor::at_the_door(&api).await;
    let fields =
        [("action", "resolve"), ("outcome", "failed"), ("note", "Forged."), ("token", "operator-token")];
    for (visitor, path) in [
        (&operator, "/operations/acme/manual-1"),
        (&operator, "/events"),
        (&operator, "/logout"),
        (&stranger, "/login"),
    ] {
        for csrf in ["", &other.csrf] {
            shows(
                &Visitor { csrf: csrf.into(), ..visitor.clone() }.post(path, &fields).await,
                403,
                "another site",
            );
        }
        shows(
            &send(visitor.form(path, &fields).header("sec-fetch-site", "same-site")).await,
            403,
            "another site",
        );
    }
    shows(&Visitor { cookie: String::new(), ..stranger }.post("/login", &fields).await, 403, "another site");
    assert!(!world.get("manual-1").await.settled);
}

#[tokio::test]
async fn roles_and_tenants_hold_in_the_console() {
    let world = Setup::default().slow_polls().start().await;
    let api = Api::start(&world).await;
    world.buy("manual-1").await;
    let path = "/operations/acme/manual-1";
    let resolve = [("action", "resolve"), ("outcome", "failed"), ("media_buy_id", ""), ("note", "Ticket 7.")];
    let viewer = Visitor::logged_in(&api, "viewer").await;
    assert!(!viewer.get(path).await.text.contains(r#"name="action""#));
    shows(&viewer.post(path, &[("action", "check")]).await, 403, "buyer role");
    let buyer = Visitor::logged_in(&api, "buyer").await;
    shows(&buyer.post(path, &resolve).await, 403, "operator role");
    shows(&buyer.post("/events", &[]).await, 403, "operator role");

    let rival = Visitor::logged_in(&api, "rival").await;
    assert_eq!((rival.get(path).await.status, rival.post(path, &resolve).await.status), (404, 404));
    assert_eq!(rival.get("?tenant=acme").await.status, 403);
    shows(&rival.get("/search?q=manual-1").await, 200, "No operation of yours");
    shows(&rival.get("").await, 200, "Nothing has been ordered yet.");

    let admin = Visitor::logged_in(&api, "admin").await;
    shows(&admin.get("/operations?state=&seller=&tenant=").await, 200, "manual-1");
    shows(&admin.get("/operations?tenant=globex").await, 200, "Nothing matches.");
    assert_eq!(goes_to(&admin.post(path, &resolve).await), "/console/operations/acme/manual-1");
    world.ends("manual-1", State::Failed, 0).await;
}

#[tokio::test]
async fn search_finds_an_operation_by_any_of_its_names_and_its_page_answers_first() {
    let world = Setup::default().slow_polls().start().await;
    let viewer = Visitor::logged_in(&Api::start(&world).await, "viewer").await;
    let under_one_key = |order| {
        let mut new = world.order(order);
        new.natural_key = "spring & summer".into();
        new
    };
    world.send("first", under_one_key("reject-1")).await;
    let bought = world.send("a+b", under_one_key("sync-1")).await.media_buy_id.unwrap();
    for name in ["a%2Bb", "+sync-1+", &bought] {
        assert_eq!(
            goes_to(&viewer.get(&format!("/search?q={name}")).await),
            "/console/operations/acme/a%2Bb"
        );
    }
    let both = viewer.get("/search?q=spring+%26+summer").await;
    assert!(both.text.contains("acme/first") && both.text.contains("acme/a%2Bb"));
    shows(&viewer.get("/search?q=%00").await, 200, "No operation of yours");
    shows(&viewer.get("/operations?limit=1").await, 200, "/console/operations?limit=1&amp;cursor=");
    shows(&viewer.get("/media-buys").await, 200, &bought);

    world.buy("manual-1").await;
    world.buy("double_book-1").await;
    world.until("double_book-1", |it| it.disputed).await;
    let answers = [
        ("a%2Bb", "<h1>Yes, we bought it.</h1>"),
        ("first", "<h1>This try bought nothing, but another did.</h1>"),
        ("manual-1", "<h1>Not confirmed yet. The seller has it.</h1>"),
        ("double_book-1", "<h1>Yes, but it is disputed.</h1>"),
    ];
    for (id, words) in answers {
        shows(&viewer.get(&format!("/operations/acme/{id}")).await, 200, words);
    }
    shows(&viewer.get("").await, 200, "1 order needs a person");
}

#[tokio::test]
async fn an_owner_answers_only_the_pause_that_the_page_showed() {
    let world = Setup::default().a2a().start().await;
    let api = Api::start(&world).await;
    let (owner, path) = (Visitor::logged_in(&api, "buyer").await, "/operations/acme/pause2-1");
    world.buy("pause2-1").await;
    let token = world.ledger.pause(&world.buyer, "pause2-1", None).await.unwrap().token;
    let page = owner.get(&format!("{path}?do=resume")).await;
    shows(&page, 200, r#"name="generation" value="1""#);
    assert!(!page.text.contains(&token));

    let answer = |generation, input| {
        [("action", "resume"), ("generation", generation), ("recovery_key", ""), ("input", input)]
    };
    let approval = r#"{"ext": {"approved": true}}"#;
    let colleague = Visitor::logged_in(&api, "colleague").await;
    shows(&colleague.post(path, &answer("1", approval)).await, 403, "Only an operator");
    shows(&owner.post(path, &answer("1", "{typed with care")).await, 422, "{typed with care</textarea>");
    goes_to(&owner.post(path, &answer("1", approval)).await);
    world.until("pause2-1", |it| it.pause.as_ref().is_some_and(|pause| pause.generation == 2)).await;
    shows(&owner.post(path, &answer("1", approval)).await, 409, "a new question");
    goes_to(&owner.post(path, &answer("2", approval)).await);
    world.ends("pause2-1", State::Completed, 1).await;
}

#[tokio::test]
async fn forms_check_release_cancel_and_retry() {
    let world = Setup::default().slow_polls().start().await;
    let operator = Visitor::logged_in(&Api::start(&world).await, "operator").await;
    world.buy("manual-1").await;
    world.sandbox.finish_silently("manual-1", adcp_ledger_sandbox::Outcome::Completed).unwrap();
    for id in ["sync-1", "sync-2"] {
        hold(&world, id, world.order(id)).await;
    }
    let steps = [
        ("manual-1", "check", State::Completed),
        ("sync-1", "dispatch", State::Completed),
        ("sync-2", "cancel", State::Canceled),
    ];
    for (id, action, state) in steps {
        let path = format!("/operations/acme/{id}");
        shows(
            &operator.get(&format!("{path}?do={action}")).await,
            200,
            &format!(r#"name="action" value="{action}""#),
        );
        goes_to(&operator.post(&path, &[("action", action)]).await);
        world.reaches(id, state).await;
    }

    world
        .sql("update @.outbox set due_at = null, last_error = '<b>500</b>' where type like '%settled'")
        .await;
    shows(&operator.get("").await, 200, "Dead letters: 3.");
    shows(&operator.get("/events?dead=true").await, 200, "&lt;b&gt;500&lt;/b&gt;");
    for (id, words) in
        [("acme/sync-2", "Queued again: 1."), ("", "Queued again: 2."), ("", "Nothing was left")]
    {
        let notice = cookie_of(&operator.post("/events", &[("tenant", "acme"), ("id", id)]).await);
        let told = Visitor { cookie: format!("{}; {notice}", operator.cookie), ..operator.clone() };
        let page = told.get("/events").await;
        assert!(page.text.contains(words) && !page.text.contains("notice good"), "{}", page.text);
        assert!(cookie_of(&page) == "adcp_ledger_notice=" && !told.get("").await.text.contains(words));
    }
    world.ends("sync-2", State::Canceled, 0).await;
}

#[tokio::test]
async fn a_seller_that_is_down_or_refuses_us_shows_at_once_and_a_held_order_is_no_fault() {
    let world = World::start().await;
    let viewer = Visitor::logged_in(&Api::start(&world).await, "viewer").await;
    world.buy("sync-1").await;
    hold(&world, "sync-held", world.order("sync-held")).await;
    let page = viewer.get("").await;
    assert!(page.text.contains("Nothing needs a person") && page.text.contains("Healthy"));

    world.sandbox.go_down().await;
    world.buy("sync-2").await;
    world.until("sync-2", |it| it.reason_code == Some(Reason::SellerUnreachable)).await;
    let page = viewer.get("").await;
    assert!(
        page.text.contains("news: Seller unreachable") && !page.text.contains("Healthy"),
        "{}",
        page.text
    );
    shows(&page, 200, "Something needs a look");
    shows(&viewer.get("/operations").await, 200, "Seller unreachable");
    let is_stale = async || viewer.get("/media-buys").await.text.contains("May be out of date: ");
    eventually("the watch to fail", async || is_stale().await.then_some(())).await;
}

#[tokio::test]
async fn an_order_that_was_never_sent_is_not_in_doubt_and_a_retry_in_doubt_is_not_left_out() {
    let world = Setup::default().quick_review().slow_polls().start().await;
    let viewer = Visitor::logged_in(&Api::start(&world).await, "viewer").await;
    for order in ["reject-1", "manual-1"] {
        let mut new = world.order(order);
        new.natural_key = "spring".into();
        world.send(order, new).await;
    }
    shows(
        &viewer.get("/operations/acme/reject-1").await,
        200,
        "<h1>This try bought nothing, but another may have.</h1>",
    );

    world.sandbox.set_token("no longer ours");
    world.buy("sync-1").await;
    world.reaches("sync-1", State::NeedsReview).await;
    shows(
        &viewer.get("/operations/acme/sync-1").await,
        200,
        "<h1>Nothing has been bought. It cannot be sent.</h1>",
    );
}

#[tokio::test]
async fn each_count_opens_a_list_of_that_many() {
    let world = Setup::default().a2a().slow_polls().start().await;
    let viewer = Visitor::logged_in(&Api::start(&world).await, "viewer").await;
    for order in ["pause-1", "pause-2", "auth_required-1", "sync-old", "sync-1", "reject-1"] {
        world.buy(order).await;
    }
    let aging = "update @.outbox set due_at = null where subject like 'sync%';
                 update @.settlements set settled_at = settled_at - interval '2 days' where key = (select key from @.operations where id = 'sync-old');
                 insert into @.settlement_tallies values (date_trunc('hour', now(), 'UTC'), -1, 'acme', 'news', 'completed')";
    world.sql(aging).await;
    let (overview, mut counts) = (viewer.get("").await.text, Vec::new());
    for tile in overview.split(r#"<a class="tile"#).skip(1) {
        let between = |before, after| tile.split(before).nth(1).unwrap().split(after).next().unwrap();
        let list = viewer.get(&between(r#"href="/console"#, "\"").replace("&amp;", "&")).await.text;
        let rows = list.matches("<tr><td").count();
        counts.push(between("<strong>", "<").parse::<usize>().unwrap());
        assert!(
            counts.last() == Some(&rows) || between("<span>", "<") == "To approve",
            "{rows} rows: {tile:.200}"
        );
    }
    assert_eq!(counts, [0, 0, 0, 2, 1, 4, 1]);
}

#[tokio::test]
async fn a_form_that_is_sent_twice_does_its_work_once_and_shows_no_error() {
    let world = World::start().await;
    let operator = Visitor::logged_in(&Api::start(&world).await, "operator").await;
    hold(&world, "sync-1", world.order("sync-1")).await;
    let buy = world.buy("sync-2").await.media_buy_id.unwrap();
    let stop = format!("/media-buys/acme/news/{buy}");
    for (path, seen) in [("/operations/acme/sync-1", "1"), (&stop, "sync-2")] {
        for _ in 0..2 {
            goes_to(&operator.post(path, &[("action", "cancel"), ("seen", seen)]).await);
        }
    }
    assert_eq!(world.ledger.media_buy(&world.buyer, "news", &buy).await.unwrap().writes.len(), 2);
}

#[tokio::test]
async fn a_refused_order_whose_buy_stands_is_not_said_to_have_bought_nothing() {
    let world = World::start().await;
    let (viewer, name) =
        (Visitor::logged_in(&Api::start(&world).await, "viewer").await, "book_then_refuse-1");
    world.buy(name).await;
    world.until(name, |it| it.disputed).await;
    let review = adcp_ledger_core::Review::new(adcp_ledger_core::Outcome::Reviewed, "The buy stands");
    world.ledger.resolve(&world.operator, name, review).await.unwrap();
    shows(&viewer.get(&format!("/operations/acme/{name}")).await, 200, "Yes, it was bought after all.");
}
