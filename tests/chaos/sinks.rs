//! One sink of each kind, each for one tenant.

use std::collections::HashMap;

use adcp_ledger_sandbox::{Proxy, Sink};
use async_nats::jetstream::stream::Stream;
use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::{
    cluster::{Cluster, address_of, proxy},
    plan::TENANTS,
    support::{
        nats::{self, Nats},
        process::sink_entry,
    },
};

pub struct Sinks {
    pub to_http: Proxy,
    pub to_broker: Proxy,
    http: Sink,
    /// Without `nats-server`, its tenant's events go to the table too.
    broker: Option<(Nats, Stream)>,
}

/// What the sinks hold, under each event's tenant and subject. A redelivery is there again.
pub struct Events(HashMap<(String, String), Vec<Value>>);

impl Sinks {
    pub async fn start() -> Self {
        let http = Sink::start().await.unwrap();
        let is_installed = std::process::Command::new("nats-server").arg("--version").output().is_ok();
        let (broker, to_broker) = if cfg!(feature = "nats") && is_installed {
            let nats = Nats::start().await;
            let (stream, way) = (nats.stream("adcp.>").await, proxy(nats.address.parse().unwrap(), 5).await);
            (Some((nats, stream)), way)
        } else {
            println!("nats-server is not on the PATH, so this run has no NATS sink");
            (None, Proxy::balancer().await.unwrap())
        };
        Self { to_http: proxy(address_of(&http.url()), 5).await, to_broker, http, broker }
    }

    /// Their part of the configuration.
    pub fn entries(&self) -> String {
        let mut entries = sink_entry(&format!("http://{}/events", self.to_http.address()));
        entries += "[[sinks]]\ntenant = '*'\nkind = 'postgres'\n";
        if self.broker.is_some() {
            let url = nats::url(self.to_broker.address());
            entries += &format!("[[sinks]]\ntenant = '{}'\nkind = 'nats'\nurl = '{url}'\n", TENANTS[2]);
        }
        entries
    }
}

impl Events {
    pub async fn read(cluster: &Cluster) -> Self {
        let Sinks { http, broker, .. } = &cluster.sinks;
        let posted = http.events().into_iter().map(|event| event.json).collect();
        let rows = cluster.sql("select event from @.published_events").await;
        let rows = rows.lines().map(|row| serde_json::from_str(row).unwrap()).collect();
        let mut stored = Vec::new();
        if let Some((_, stream)) = broker {
            let last = stream.get_info().await.unwrap().state.last_sequence;
            let messages = stream::iter(1..=last).map(async |place| {
                serde_json::from_slice(&stream.get_raw_message(place).await.unwrap().payload).unwrap()
            });
            stored = messages.buffered(64).collect().await;
        }
        let in_table = if broker.is_some() { &TENANTS[1..2] } else { &TENANTS[1..] };
        let sinks: [(Vec<Value>, _); 3] =
            [(posted, &TENANTS[..1]), (rows, in_table), (stored, &TENANTS[2..])];
        let mut all = HashMap::<_, Vec<_>>::new();
        for (events, tenants) in sinks {
            for event in events {
                let [tenant, subject] =
                    ["tenant", "subject"].map(|it| event[it].as_str().unwrap().to_owned());
                assert!(tenants.contains(&tenant.as_str()), "another tenant's sink got {event}");
                all.entry((tenant, subject)).or_default().push(event);
            }
        }
        Self(all)
    }

    /// One operation's events of one kind, such as `settled`.
    pub fn of(&self, operation: &Value, kind: &str) -> Vec<&Value> {
        let [tenant, id] = ["tenant", "id"].map(|it| operation[it].as_str().unwrap_or_default().to_owned());
        let events = self.0.get(&(tenant, id)).into_iter().flatten();
        events.filter(|event| event["type"] == format!("adcp.operation.{kind}")).collect()
    }
}
