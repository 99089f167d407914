//! The console, through its forms and in a real browser.

use adcp_ledger_core::{Principal, Role, Source, State, Tenants};
use reqwest::{Method, RequestBuilder};
use serde_json::json;

use crate::support::{
    Setup, World,
    api::{Answer, Api, send},
    python,
};

const MARKUP: &str = "<img src=x onerror=alert(1)><script>document.title='taken'</script>";

/// What a browser keeps between pages.
#[derive(Clone)]
struct Visitor {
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
        let mut visitor = Self::at_the_door(api).await;
        visitor.cookie = cookie_of(&visitor.post("/login", &[("token", &format!("{who}-token"))]).await);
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

    async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Answer {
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
    assert_eq!(cookie_of(&viewer.post("/logout", &[]).await), "adcp_ledger_session=");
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
    shows(&rival.get("").await, 200, "Nothing has been staged yet.");

    let admin = Visitor::logged_in(&api, "admin").await;
    shows(&admin.get("/operations?state=&seller=&tenant=").await, 200, "manual-1");
    shows(&admin.get("/operations?tenant=globex").await, 200, "Nothing matches.");
    assert_eq!(goes_to(&admin.post(path, &resolve).await), "/console/operations/acme/manual-1?done=resolve");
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
        ("first", "<h1>No, this bought nothing.</h1>"),
        ("first", "Another operation did buy under this natural key"),
        ("manual-1", "<h1>Not confirmed yet. The seller has it.</h1>"),
        ("double_book-1", "<h1>Yes, but it is disputed.</h1>"),
    ];
    for (id, words) in answers {
        shows(&viewer.get(&format!("/operations/acme/{id}")).await, 200, words);
    }
    shows(&viewer.get("").await, 200, "1 operation needs a person");
}

#[tokio::test]
async fn an_owner_answers_only_the_pause_that_the_page_showed() {
    let world = Setup::default().a2a().start().await;
    let api = Api::start(&world).await;
    let (owner, path) = (Visitor::logged_in(&api, "buyer").await, "/operations/acme/pause2-1");
    world.buy("pause2-1").await;
    let token = world.ledger.pause(&world.buyer, "pause2-1", None).await.unwrap().token;
    let page = owner.get(path).await;
    shows(&page, 200, r#"name="generation" value="1""#);
    assert!(!page.text.contains(&token));

    let answer = |generation, input| {
        [("action", "resume"), ("generation", generation), ("recovery_key", ""), ("input", input)]
    };
    let approval = r#"{"ext": {"approved": true}}"#;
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
        let mut new = world.order(id);
        new.hold = true;
        world.ledger.stage(&world.buyer, id, new).await.unwrap();
    }
    let steps = [
        ("manual-1", "check", State::Completed),
        ("sync-1", "dispatch", State::Completed),
        ("sync-2", "cancel", State::Canceled),
    ];
    for (id, action, state) in steps {
        let path = format!("/operations/acme/{id}");
        shows(&operator.get(&path).await, 200, &format!(r#"name="action" value="{action}""#));
        goes_to(&operator.post(&path, &[("action", action)]).await);
        world.reaches(id, state).await;
    }

    world
        .sql("update @.outbox set due_at = null, last_error = '<b>500</b>' where type like '%settled'")
        .await;
    shows(&operator.get("").await, 200, "Dead letters: 3.");
    shows(&operator.get("/events?dead=true").await, 200, "&lt;b&gt;500&lt;/b&gt;");
    assert!(
        goes_to(&operator.post("/events", &[("tenant", "acme"), ("id", "acme/sync-2")]).await)
            .ends_with("retried=1")
    );
    assert!(
        goes_to(&operator.post("/events", &[("tenant", "acme"), ("id", "")]).await).ends_with("retried=2")
    );
    world.ends("sync-2", State::Canceled, 0).await;
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn in_chromium_an_operator_finds_a_stuck_buy_reads_its_timeline_and_resolves_it() {
    let world = Setup::default().quick_review().slow_polls().start().await;
    let api = Api::start(&world).await;
    let mut new = world.order("manual-1");
    new.natural_key = MARKUP.into();
    world.send("op-stuck", new).await;
    assert_eq!(world.sandbox.send(&world.sandbox.callback("manual-1").unwrap()).await.unwrap(), 200);
    // The seller books, says so without a result, and then refuses to be asked.
    world.sandbox.finish_silently("manual-1", adcp_ledger_sandbox::Outcome::Completed).unwrap();
    let mut callback = world.sandbox.callback("manual-1").unwrap();
    callback.body["result"] = json!({});
    callback.body["message"] = json!(MARKUP);
    world.sandbox.set_token("no longer ours");
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 503);
    world.reaches("op-stuck", State::NeedsReview).await;

    python(&["-c", include_str!("console_in_browser.py"), &api.origin, MARKUP]).await;
    let resolved = world.get("op-stuck").await;
    assert_eq!(
        (resolved.source, resolved.media_buy_id.as_deref()),
        (Some(Source::Operator), Some("mb-by-phone"))
    );
    assert_eq!((world.sandbox.total_purchases(), world.events("op-stuck", "settled").await.len()), (1, 1));
}
