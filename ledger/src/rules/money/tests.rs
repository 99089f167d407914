use adcp_ledger_protocol::Release;
use jiff::{Timestamp, tz::TimeZone};
use proptest::{prelude::*, test_runner::RngSeed};
use rust_decimal::Decimal;
use serde_json::{Value, json};

use super::*;

fn usd(amount: impl Into<Decimal>) -> Money {
    Money::new(amount, "USD".parse().unwrap())
}

fn buy(a: u32, b: u32) -> Budget {
    let packages = json!([{"package_id": "a", "budget": a}, {"package_id": "b", "budget": b}]);
    Budget::listed(&json!({"currency": "USD", "packages": packages}))
}

fn total(amount: u32) -> Value {
    json!({"total_budget": {"amount": amount, "currency": "USD"}})
}

fn shown(amount: u32) -> Budget {
    Budget::confirmed(&json!({"total_budget": amount}))
}

fn rise(request: Value) -> Option<Money> {
    Commitment::of_change(&request, &buy(100, 200), None).asked()
}

fn limit(change: impl FnOnce(&mut Limit)) -> Limit {
    let mut limit = Limit::new(usd(0).currency);
    change(&mut limit);
    limit
}

fn ask(adds: Option<Money>) -> Ask<'static> {
    static ACCOUNT: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| json!({"account_id": "a1"}));
    let at = "2030-03-31T12:00:00Z".parse().unwrap();
    Ask {
        tenant: "acme",
        principal: "agent",
        seller: "news",
        account: Some(&ACCOUNT),
        at,
        adds,
        on_top_of: 0.into(),
    }
}

#[test]
fn a_change_commits_its_rise_over_the_confirmed_budget() {
    let package = |id: &str, budget: i32| json!({"package_id": id, "budget": budget});
    assert_eq!(rise(total(450)), Some(usd(150)));
    assert_eq!(rise(total(50)), Some(usd(0)));
    assert_eq!(rise(json!({"paused": true})), Some(usd(0)));
    assert_eq!(
        rise(json!({"packages": [package("a", 130)], "new_packages": [{"budget": 5}]})),
        Some(usd(35))
    );
    assert_eq!(rise(json!({"packages": [package("a", 150), package("b", 150)]})), Some(usd(0)));
    assert_eq!(rise(json!({"packages": [package("unheard-of", 70)]})), Some(usd(70)));
    assert_eq!(Commitment::of_change(&total(450), &Budget::default(), None).asked(), Some(usd(450)));
}

#[test]
fn no_shape_of_change_hides_a_rise() {
    let package = |id: &str, budget: i32| json!({"package_id": id, "budget": budget});
    let mut beside_a_total = total(300);
    beside_a_total["packages"] = json!([package("a", 900)]);
    assert_eq!(rise(beside_a_total), Some(usd(800)));
    assert_eq!(
        rise(json!({"packages": [package("a", 0), package("a", 0), package("b", 400)]})),
        Some(usd(100))
    );
    let canceled = json!([{"package_id": "b", "canceled": true, "budget": 0}]);
    assert_eq!(rise(json!({"packages": canceled, "new_packages": [{"budget": 200}]})), Some(usd(200)));
    assert_eq!(
        rise(json!({"total_budget": {"amount": 300, "currency": "KWD"}})).unwrap().to_string(),
        "300.000 KWD"
    );
    assert_eq!(rise(json!({"packages": [package("a", -900), package("b", 900)]})), None);
    assert_eq!(rise(json!({"new_packages": [{"impressions": 1_000_000}]})), None);
    assert_eq!(rise(json!({"proposal_id": "amendment"})), None);
}

#[test]
fn a_write_that_may_cost_something_and_states_no_price_is_unknown() {
    let is_free = |release: Release, tool, request| {
        Commitment::of_other(release.tool(tool).unwrap(), &request, None).is_free()
    };
    assert!(is_free(Release::V3_2, "sync_creatives", json!({})));
    assert!(is_free(Release::V3_2, "build_creative", json!({"mode": "estimate"})));
    assert!(is_free(Release::V3_2, "update_rights", json!({"paused": true})));
    assert!(!is_free(Release::V3_2, "update_rights", json!({"paused": true, "impression_cap": 9})));
    assert!(!is_free(Release::V3_2, "activate_signal", json!({})));
    assert!(Release::ALL.into_iter().all(|release| !is_free(release, "acquire_rights", json!({}))));
}

#[test]
fn what_the_seller_confirms_replaces_our_figure() {
    let confirmed = |mut commitment: Commitment, total| {
        commitment.confirm(&shown(total));
        (commitment.figure().unwrap(), commitment.excess().is_some())
    };
    let purchase = Commitment::of_purchase(&total(100), None);
    assert_eq!(confirmed(purchase.clone(), 90), (usd(90), false));
    assert_eq!(confirmed(purchase, 110), (usd(110), true));
    let change = |request: Value| Commitment::of_change(&request, &buy(100, 200), None);
    assert_eq!(confirmed(change(total(400)), 400), (usd(100), false));
    assert_eq!(confirmed(change(total(400)), 450), (usd(150), true));
    assert_eq!(confirmed(change(total(100)), 250), (usd(0), false));
    assert_eq!(confirmed(change(json!({"proposal_id": "amendment"})), 340), (usd(40), false));
}

#[test]
fn a_rise_that_an_earlier_write_covered_is_freed_only_at_settlement() {
    let mut commitment = Commitment::of_change(&total(900), &buy(100, 200), None);
    commitment.revise(&Commitment::of_change(&total(900), &buy(300, 200), None));
    assert_eq!(commitment.counted(Standing::Open), Some(usd(600)));
    commitment.confirm(&Budget::default());
    assert_eq!(commitment.counted(Standing::Completed), Some(usd(400)));
}

#[test]
fn doubt_and_a_second_buy_count_and_only_a_plain_failure_is_free() {
    let mut commitment = Commitment::of_purchase(&total(100), None);
    assert_eq!(commitment.counted(Standing::Open), Some(usd(100)));
    assert_eq!(commitment.counted(Standing::NoEffect), None);
    commitment.count_others(vec![("second".into(), None)]);
    assert_eq!(commitment.counted(Standing::NoEffect), Some(usd(100)));
    commitment.count_others(vec![("second".into(), Some(shown(130)))]);
    assert_eq!(commitment.counted(Standing::Completed), Some(usd(230)));
}

#[test]
fn every_matching_limit_applies_and_the_lowest_of_a_window_is_checked() {
    let limits = [
        limit(|it| (it.per_day, it.per_month) = (Some(500.into()), Some(900.into()))),
        limit(|it| it.per_day = Some(400.into())),
        limit(|it| (it.account, it.per_day) = (Some("a1".into()), Some(300.into()))),
        limit(|it| (it.account, it.per_day) = (Some("a2".into()), Some(1.into()))),
        limit(|it| (it.seller, it.per_day) = (Some("other".into()), Some(2.into()))),
        limit(|it| (it.principal, it.approve_above) = (Some("other".into()), Some(3.into()))),
    ];
    let Admission { caps, approval } = admit(&ask(Some(usd(50))), &limits);
    assert_eq!(caps.iter().map(|cap| cap.amount).collect::<Vec<_>>(), [400, 900, 300].map(Decimal::from));
    assert_eq!(approval, None);
    let usage = Usage { used: 250.into(), warned: Vec::new() };
    assert!(caps[2].check(&usage, 50.into()).is_ok());
    assert_eq!(
        caps[2].check(&usage, Decimal::new(5001, 2)).unwrap_err().to_string(),
        "this write commits 50.01 USD, which would pass the daily limit of 300.00 USD for tenant acme, account a1: \
         250.00 USD is used, and it resets at 2030-04-01T00:00:00Z. Nothing was sent; tell the person who \
         sets the limits"
    );
    assert!(!caps[0].warns(&usage, 69.into()) && caps[0].warns(&usage, 70.into()));
    assert!(!caps[0].warns(&Usage { warned: vec![400.into()], ..usage }, 70.into()));
}

#[test]
fn what_is_large_or_cannot_be_counted_waits_for_approval() {
    let limits = [limit(|it| it.approve_above = Some(100.into()))];
    let approval = |ask: Ask<'_>| admit(&ask, &limits).approval;
    let euros = Money::new(1, "EUR".parse().unwrap());
    assert_eq!(approval(ask(Some(usd(100)))), None);
    assert_eq!(approval(ask(Some(usd(101)))), Some(Approval::Above(usd(100))));
    assert_eq!(approval(ask(Some(euros))), Some(Approval::OtherCurrency(euros.currency)));
    assert_eq!(approval(ask(None)), Some(Approval::UnknownAmount));
    assert_eq!(admit(&ask(None), &[]), Admission::default());
    let by_account = [limit(|it| (it.account, it.per_day) = (Some("a1".into()), Some(1.into())))];
    let by_brand = json!({"brand": {"domain": "brand.example"}, "operator": "agency.example"});
    let ask = Ask { account: Some(&by_brand), ..ask(Some(usd(5))) };
    assert_eq!(admit(&ask, &by_account).approval, Some(Approval::UnknownAccount));
}

#[test]
fn a_day_follows_its_zone_through_a_change_of_clocks() {
    let paris =
        limit(|it| (it.per_day, it.timezone) = (Some(1.into()), TimeZone::get("Europe/Paris").unwrap()));
    let Window { starts, ends, .. } = paris.caps("acme", ask(None).at).next().unwrap().window;
    assert_eq!(format!("{starts} {ends}"), "2030-03-30T23:00:00Z 2030-03-31T22:00:00Z");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Default::default() })]

    #[test]
    fn periods_hold_their_moment_begin_on_a_quarter_hour_and_leave_no_gap(
        zone in prop::sample::select(jiff::tz::db().available().map(|it| it.to_string()).collect::<Vec<_>>()),
        second in 1_700_000_000i64..2_500_000_000,
    ) {
        let timezone = TimeZone::get(&zone).unwrap();
        let limit = limit(|it| (it.per_day, it.per_month, it.timezone) = (Some(1.into()), Some(1.into()), timezone));
        let at = Timestamp::from_second(second).unwrap();
        for (index, Cap { window, .. }) in limit.caps("acme", at).enumerate() {
            prop_assert!((window.starts..window.ends).contains(&at));
            prop_assert_eq!(window.starts.as_second() % 900, 0);
            prop_assert_eq!(limit.caps("acme", window.ends).nth(index).unwrap().window.starts, window.ends);
        }
    }

    #[test]
    fn a_buy_never_exceeds_what_its_writes_committed(
        changes in prop::collection::vec((prop::option::of(0..1000u32), prop::option::of(0..1000u32)), 1..12),
    ) {
        let (mut a, mut b, mut committed) = (100, 200, Decimal::from(300));
        for (new_a, new_b) in changes {
            let packages = [("a", new_a), ("b", new_b)].into_iter().filter(|(_, budget)| budget.is_some());
            let packages: Vec<_> = packages.map(|(id, budget)| json!({"package_id": id, "budget": budget})).collect();
            let mut commitment = Commitment::of_change(&json!({"packages": packages}), &buy(a, b), None);
            let before = a + b;
            (a, b) = (new_a.unwrap_or(a), new_b.unwrap_or(b));
            prop_assert_eq!(commitment.asked(), Some(usd((a + b).saturating_sub(before))));
            if !packages.is_empty() {
                commitment.confirm(&shown(a + b));
            }
            prop_assert_eq!(commitment.figure(), commitment.asked());
            committed += commitment.figure().unwrap().amount;
            prop_assert!(Decimal::from(a + b) <= committed);
        }
    }

    #[test]
    fn small_increases_never_add_more_than_the_threshold_without_approval(
        steps in prop::collection::vec(1..150u32, 1..30),
    ) {
        let limits = [limit(|it| it.approve_above = Some(100.into()))];
        let (mut budget, mut unapproved) = (0, 0);
        for step in steps {
            let ask = Ask { on_top_of: budget.into(), ..ask(Some(usd(step))) };
            unapproved = if admit(&ask, &limits).approval.is_some() { 0 } else { unapproved + step };
            budget += step;
            prop_assert!(unapproved <= 100);
        }
    }

    #[test]
    fn cents_survive_json_and_add_up_exactly(cents in prop::collection::vec(0..1_000_000_000_000i64, 1..20)) {
        let lines: Vec<Value> = cents.iter().map(|it| format!(r#"{{"budget": {}}}"#, Decimal::new(*it, 2)).parse().unwrap()).collect();
        let sum = Budget::requested(&json!({"purchases": lines})).money(Some(usd(0).currency)).unwrap();
        prop_assert_eq!(sum.amount, Decimal::new(cents.iter().sum(), 2));
        prop_assert_eq!(serde_json::from_str::<Money>(&serde_json::to_string(&sum).unwrap()).unwrap(), sum);
    }
}
