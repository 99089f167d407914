//! The search that both models share.

use std::{
    fmt::Debug,
    hash::{DefaultHasher, Hash, Hasher},
    time::Instant,
};

use stateright::{Checker, Expectation, HasDiscoveries, Model, Property};

pub fn fingerprint(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A scenario's budget of faults, which `ADCP_MODEL_DEPTH=deep` raises by one.
pub fn faults(usual: u8) -> u8 {
    usual + u8::from(std::env::var("ADCP_MODEL_DEPTH").is_ok_and(|depth| depth == "deep"))
}

/// Visits every state of a model, and panics with the shortest run that breaks a promise.
pub fn explore<M>(model: M, faults: u8)
where
    M: Model<State: Hash + Debug + Clone + PartialEq + Send + Sync, Action: Debug + Clone + PartialEq>
        + Send
        + Sync
        + 'static,
{
    let started = Instant::now();
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    println!(
        "{name}: {faults} faults, {} unique states, {:.1?}",
        checker.unique_state_count(),
        started.elapsed()
    );

    let (mut found, mut broken, mut unreached) = (checker.discoveries(), String::new(), Vec::new());
    for Property { name, expectation, .. } in checker.model().properties() {
        match (expectation, found.remove(name)) {
            (Expectation::Always, Some(path)) => {
                let last = format!("{:?}", path.last_state());
                broken += &format!("broken: {name}\n  by {:?}\n  in {last}\n", path.into_actions());
            }
            (Expectation::Sometimes, None) => unreached.push(name),
            _ => {}
        }
    }
    assert!(broken.is_empty(), "{broken}");
    assert!(unreached.is_empty(), "never reached: {unreached:?}");
}
