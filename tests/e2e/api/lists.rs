//! Lists, against the same filters applied to everything.

use std::cmp::Reverse;

use adcp_ledger_core::{
    Caller, Filter, NewOperation, OperationView, Role, State, Tenants, protocol::Release,
};
use adcp_ledger_sandbox::samples;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::support::{
    Setup, World,
    api::{Api, column},
    world::principals,
};

/// Makes one purchase order so large that lists take another way to it. The added rows have no state, so none is listed.
const BLANKET_ORDER: &str = "
    insert into @.operations (key, tenant, id, principal, seller, tool, account, natural_key, folded_key, purchase_order_ref, created_at, binding, secrets)
    select gen_random_uuid(), 'other', n, '', 'news', '', '', n, n, 'sync-1', now(), '', '' from generate_series(1, 2100) n";

/// So many facets that lists try the newest operations first.
const MANY_FACETS: &str = "insert into @.facets (tenant, principal, seller, tool, account, state)
                           select 'acme', 'admin', 'news', 'buy_products', n, 'completed' from generate_series(1, 300) n";

/// Operations of two tenants, sellers and tools, in the order of staging, none of which will move.
async fn populate(world: &World, random: &mut StdRng) -> Vec<OperationView> {
    let mut radio = world.seller.clone();
    radio.id = "radio".into();
    world
        .directory
        .replace(principals(), vec![(Tenants::All, world.seller.clone()), (Tenants::All, radio)])
        .unwrap();
    let mut staged = Vec::new();
    for n in 0..80 {
        let caller = Caller::new("admin", *["acme", "globex"].choose(random).unwrap(), Role::Operator);
        let caller = if n % 3 == 0 { world.buyer.clone() } else { caller };
        let (id, seller) = (format!("op-{n}"), *["news", "radio"].choose(random).unwrap());
        let order = *["sync-1", "sync-2", "reject-1", "manual-1"].choose(random).unwrap();
        let mut new = NewOperation::new(seller, &id, samples::buy(order));
        if random.random_bool(0.25) {
            new = NewOperation::new(
                seller,
                "shared",
                samples::request(Release::default().tool("control_media_buy").unwrap()),
            );
            new.tool = Some("control_media_buy".into());
        }
        new.request["account"] = serde_json::json!({"account_id": format!("acct-{}", n % 2)});
        new.hold = true;
        world.ledger.stage(&caller, &id, new).await.unwrap();
        staged.push((caller, id));
    }
    // They settle in another order than they were staged in.
    for (caller, id) in staged.iter().rev().filter(|_| random.random_bool(0.8)) {
        world.ledger.dispatch(caller, id, None).await.unwrap();
    }
    let disputed =
        "update @.settlements set disputed = true, document = jsonb_set(document::jsonb, '{phase,settled,dispute}', '{\"is_open\": true}')
                    where key in (select key from @.operations where id like '%3')";
    world.sql(disputed).await;
    // Half of the open ones are old enough to be indexed.
    world.sql("update @.open_operations set young_until = null where key::text ~ '[0-7]$'").await;
    let mut all = Vec::new();
    for (caller, id) in staged {
        all.push(world.ledger.get(&caller, &id).await.unwrap());
    }
    all
}

fn matches(filter: &Filter, it: &OperationView) -> bool {
    let is = |wanted: &Option<String>, value: Option<&String>| wanted.is_none() || wanted.as_ref() == value;
    filter.state.is_none_or(|state| it.is(state))
        && is(&filter.seller, Some(&it.seller))
        && is(&filter.tool, Some(&it.tool))
        && is(&filter.staged_by, Some(&it.principal))
        && filter
            .account
            .as_ref()
            .is_none_or(|id| it.account.as_ref().is_some_and(|it| it["account_id"] == **id))
        && is(&filter.natural_key, Some(&it.natural_key))
        && is(&filter.media_buy_id, it.media_buy_id.as_ref())
        && is(&filter.purchase_order_ref, it.purchase_order_ref.as_ref())
        && filter.disputed.is_none_or(|disputed| it.disputed == disputed)
        && filter.settled_from.is_none_or(|from| it.settled_at.is_some_and(|at| at >= from))
        && filter.settled_to.is_none_or(|to| it.settled_at.is_some_and(|at| at < to))
}

#[tokio::test]
async fn any_mix_of_filters_pages_through_exactly_its_operations_newest_first() {
    let world = Setup::default().without_worker().start().await;
    let random = &mut StdRng::seed_from_u64(7);
    let all = populate(&world, random).await;
    let several = Tenants::Named(vec!["globex".into(), "acme".into(), "acme".into(), "initech".into()]);
    let scopes = [Tenants::All, Tenants::one("acme"), several];
    let mut found = 0;
    for round in 0..300 {
        if round == 150 {
            world.sql(BLANKET_ORDER).await;
        }
        if round == 75 {
            world.sql(MANY_FACETS).await;
        }
        let (like, other) = (all.choose(random).unwrap(), all.choose(random).unwrap());
        let (tenants, limit) = (scopes.choose(random).unwrap(), random.random_range(1..12));
        let mut maybe = |chance| random.random_bool(chance);
        let mut filter = Filter {
            purchases: false,
            state: State::parse(&like.state).filter(|_| maybe(0.3)),
            seller: maybe(0.3).then(|| like.seller.clone()),
            tool: maybe(0.3).then(|| like.tool.clone()),
            staged_by: maybe(0.2).then(|| like.principal.clone()),
            account: maybe(0.2)
                .then(|| like.account.as_ref().unwrap()["account_id"].as_str().unwrap().into()),
            natural_key: maybe(0.15).then(|| like.natural_key.clone()),
            media_buy_id: like.media_buy_id.clone().filter(|_| maybe(0.2)),
            purchase_order_ref: like.purchase_order_ref.clone().filter(|_| maybe(0.2)),
            disputed: maybe(0.3).then_some(other.disputed),
            settled_from: like.settled_at.filter(|_| maybe(0.3)),
            settled_to: other.settled_at.filter(|_| maybe(0.3)),
            cursor: None,
            limit: Some(limit),
        };
        let mut expected: Vec<_> =
            all.iter().rev().filter(|it| tenants.contains(&it.tenant) && matches(&filter, it)).collect();
        if filter.settled_from.or(filter.settled_to).is_some() {
            expected.sort_by_key(|it| Reverse(it.settled_at));
        }
        let mut listed = Vec::new();
        loop {
            let page = world.ledger.queries().list(tenants, &filter).await.unwrap();
            assert!(page.items.len() == limit || page.next_cursor.is_none(), "{filter:?}");
            listed.extend(page.items.into_iter().map(|it| it.id));
            filter.cursor = page.next_cursor;
            if filter.cursor.is_none() {
                break;
            }
        }
        assert_eq!(listed, expected.iter().map(|it| &*it.id).collect::<Vec<_>>(), "{tenants:?} {filter:?}");
        found += listed.len();
    }
    assert!(found > 2000, "the filters matched only {found}");
}

#[tokio::test]
async fn new_operations_do_not_shift_the_next_page() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    for id in ["sync-1", "sync-2", "reject-1", "sync-3"] {
        world.buy(id).await;
    }
    let path = "/v1/operations?state=completed&seller=news&tool=buy_products&disputed=false&settled_from=2020-01-01&limit=2";
    let first = api.get("viewer", path).await.expect(200);
    assert_eq!(column(&first, "id"), ["sync-3", "sync-2"]);
    assert!(first["items"][0].get("request").is_none());
    world.buy("sync-4").await;
    let cursor = first["next_cursor"].as_str().unwrap();
    let rest = api.get("viewer", &format!("{path}&cursor={cursor}")).await.expect(200);
    assert_eq!((column(&rest, "id"), rest["next_cursor"].is_null()), (vec!["sync-1"], true));
    api.get("viewer", &format!("/v1/operations?cursor={cursor}")).await.problem(422, "invalid");
}
