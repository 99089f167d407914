//! The processes, the database pair, the sellers and the sink, with a proxy on every way between them.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use adcp_ledger_core::protocol::Release;
use adcp_ledger_sandbox::{Postgres, Proxy, Seller, SellerOptions};
use futures_util::future::join_all;
use tokio::{sync::Mutex, time::sleep};

use crate::{
    plan::{Fault, LIMITED, Link, REPLICAS, ROLES, SELLERS, TENANTS},
    sinks::Sinks,
    support::{
        eventually,
        process::{Api, Deployment, Process, Signal},
    },
};

const LEASE: &str = "2s";
const PAST_A_LEASE: Duration = Duration::from_millis(2500);
const CUT: Duration = Duration::from_millis(500);
const TIMINGS: &str = "timeout = \"4s\"\npoll_interval = \"1s\"\nreview_after = \"10s\"\n";

pub struct Cluster {
    /// Both API replicas, behind one address, as each tenant's buyer calls them.
    pub apis: [Api; TENANTS.len()],
    pub limit: u64,
    pub sellers: Vec<Seller>,
    pub sinks: Sinks,
    replicas: Vec<Mutex<Replica>>,
    deployments: Vec<Deployment>,
    /// The first primary, and its standby.
    servers: [Postgres; 2],
    primary: AtomicUsize,
    /// Held through each fault that takes the database away, so that they come one at a time.
    database_turn: Mutex<()>,
    to_servers: [Proxy; 2],
    to_sellers: Vec<Proxy>,
    to_api: Proxy,
    to_receivers: Proxy,
    inflicted: std::sync::Mutex<BTreeMap<&'static str, usize>>,
}

struct Replica {
    process: Process,
    /// Where its balancer reaches it.
    address: Option<SocketAddr>,
}

pub async fn proxy(target: SocketAddr, latency_ms: u64) -> Proxy {
    let proxy = Proxy::start(target).await.unwrap();
    // Time on the wire is what gives a kill something to land in.
    proxy.set_latency(Duration::from_millis(latency_ms));
    proxy
}

pub fn address_of(url: &str) -> SocketAddr {
    url.split('/').nth(2).unwrap().parse().unwrap()
}

impl Cluster {
    pub async fn start(limit: u64) -> Self {
        // Only the ledger's own insistence makes a commit wait for the disk and the standby here.
        let lax = Postgres::builder().tcp().setting("synchronous_commit", "off");
        let primary = lax.setting("wal_retrieve_retry_interval", "100ms").start().await.unwrap();
        let standby = primary.standby().await.unwrap();
        let to_server = async |server: &Postgres| proxy((Ipv4Addr::LOCALHOST, server.port()).into(), 1).await;
        let to_servers = [to_server(&primary).await, to_server(&standby).await];

        let sinks = Sinks::start().await;
        let (mut sellers, mut to_sellers) = (Vec::new(), Vec::new());
        let mut rest = sinks.entries();
        for tenant in TENANTS {
            rest += &format!(
                "[[principals]]\nid = '{tenant}-buyer'\ntenant = '{tenant}'\nrole = 'buyer'\ntoken = '{tenant}-buyer-token'\n"
            );
        }
        rest +=
            &format!("[[limits]]\ntenant = '{}'\ncurrency = 'USD'\nper_month = {limit}\n", TENANTS[LIMITED]);
        for id in SELLERS {
            let mut options = SellerOptions { native_push: true, delay_ms: 300, ..SellerOptions::default() };
            if id == "careless" {
                (options.releases, options.readback_context, options.list_lag_ms) =
                    (vec![Release::V3_0], false, 500);
                (options.replay_changes, options.check_revisions) = (false, false);
            }
            let release = options.releases.iter().max().unwrap().as_str();
            let seller = Seller::start(options).await.unwrap();
            let way = proxy(seller.address(), 25).await;
            let (protocol, path) = if id == "a2a" { ("a2a", "") } else { ("mcp", "mcp") };
            let (url, token) = (format!("http://{}/{path}", way.address()), seller.token());
            rest += &format!(
                "[[sellers]]\nid = '{id}'\ntenant = {TENANTS:?}\nurl = '{url}'\nprotocol = '{protocol}'\ntoken = '{token}'\n\
                 adcp_version = '{release}'\ncurrency = 'USD'\n{TIMINGS}"
            );
            sellers.push(seller);
            to_sellers.push(way);
        }

        let (to_api, to_receivers) = (Proxy::balancer().await.unwrap(), Proxy::balancer().await.unwrap());
        let mut deployments: Vec<_> = (0..REPLICAS).map(|_| Deployment::blank()).collect();
        let (schema, keys) = (deployments[0].schema.clone(), deployments[0].keys.clone());
        for deployment in &mut deployments {
            let hosts = to_servers.each_ref().map(|way| way.address().to_string()).join(",");
            deployment.database_url = primary.url_via(&hosts);
            deployment.public_url = Some(format!("http://{}", to_receivers.address()));
            (deployment.schema, deployment.keys) = (schema.clone(), keys.clone());
            (deployment.lease, deployment.rest) = (LEASE, rest.clone());
            deployment.save();
        }
        deployments[0].run(&["migrate"]).await.succeeds();

        let mut cluster = Self {
            apis: TENANTS.map(|tenant| {
                let mut api = Api::new(format!("http://{}", to_api.address()));
                api.token = format!("{tenant}-buyer-token");
                api
            }),
            limit,
            sellers,
            sinks,
            replicas: Vec::new(),
            deployments,
            servers: [primary, standby],
            primary: AtomicUsize::new(0),
            database_turn: Mutex::default(),
            to_servers,
            to_sellers,
            to_api,
            to_receivers,
            inflicted: Default::default(),
        };
        let replicas = join_all((0..ROLES.len() * REPLICAS).map(|index| cluster.launch(index))).await;
        cluster.replicas = replicas.into_iter().map(Mutex::new).collect();
        cluster
    }

    fn balancer(&self, index: usize) -> Option<&Proxy> {
        [&self.to_api, &self.to_receivers].get(index / REPLICAS).copied()
    }

    /// It does not wait for the database, which may be down.
    async fn launch(&self, index: usize) -> Replica {
        let role = ROLES[index / REPLICAS];
        let process =
            self.deployments[index % REPLICAS].spawn(&["serve", "--role", role, "--until-stdin-closes"]);
        let Some(balancer) = self.balancer(index) else {
            process.logged("working").await;
            return Replica { process, address: None };
        };
        let address = address_of(&process.url(role).await);
        balancer.add_target(address);
        Replica { process, address: Some(address) }
    }

    pub async fn inflict(self: Arc<Self>, fault: Fault) {
        let touches_database = matches!(
            fault,
            Fault::CrashDatabase
                | Fault::Failover
                | Fault::LoseCommitAcknowledgement
                | Fault::Cut(Link::Database)
                | Fault::Stall(Link::Database)
        );
        let _turn = if touches_database { Some(self.database_turn.lock().await) } else { None };
        let primary = self.primary.load(SeqCst);
        let way = |link| match link {
            Link::Seller(seller) => &self.to_sellers[seller],
            Link::Database => &self.to_servers[primary],
            Link::Callbacks => &self.to_receivers,
            Link::Sink => &self.sinks.to_http,
            Link::Broker => &self.sinks.to_broker,
        };
        let name = match fault {
            Fault::Kill(index) => {
                let mut replica = self.replicas[index].lock().await;
                assert!(replica.process.is_running(), "a process died by itself");
                if let Some((balancer, address)) = self.balancer(index).zip(replica.address) {
                    balancer.remove_target(address);
                }
                replica.process.stop(Signal::SIGKILL).await;
                assert!(!replica.process.logs().contains("panicked"));
                *replica = self.launch(index).await;
                "kills"
            }
            Fault::Freeze(index) => {
                let replica = self.replicas[index].lock().await;
                replica.process.signal(Signal::SIGSTOP);
                sleep(PAST_A_LEASE).await;
                replica.process.signal(Signal::SIGCONT);
                // It must live long enough to act on what it believed before.
                sleep(CUT).await;
                "freezes"
            }
            Fault::Cut(link) => {
                way(link).cut().await;
                sleep(CUT).await;
                way(link).resume().await.unwrap();
                "cuts"
            }
            Fault::Stall(link) => {
                way(link).stall();
                sleep(PAST_A_LEASE).await;
                way(link).resume().await.unwrap();
                "stalls"
            }
            Fault::LoseCommitAcknowledgement => return way(Link::Database).drop_reply_to(".write("),
            Fault::CrashDatabase => {
                self.servers[primary].crash().await.unwrap();
                self.servers[primary].restart().await.unwrap();
                "database crashes"
            }
            Fault::Failover => {
                self.servers[0].crash().await.unwrap();
                self.to_servers[0].cut().await;
                self.servers[1].promote().await.unwrap();
                self.primary.store(1, SeqCst);
                "failovers"
            }
        };
        *self.inflicted.lock().unwrap().entry(name).or_default() += 1;
    }

    /// The faults that have been carried out.
    pub fn inflicted(&self) -> BTreeMap<&'static str, usize> {
        let mut inflicted = self.inflicted.lock().unwrap().clone();
        inflicted
            .insert("lost commit acknowledgements", self.to_servers.iter().map(Proxy::dropped_replies).sum());
        inflicted
    }

    /// Whether a check is worth its while. Nothing is concluded from this.
    pub async fn is_quiet(&self) -> bool {
        let busy = "select 1 from @.states where settled_at is null and state <> 'needs-review'
             union all select 1 from @.outbox where type like 'adcp.operation.%' limit 1";
        self.sql(busy).await.is_empty()
    }

    /// Asks the primary. `@.` stands for the ledger's schema.
    pub async fn sql(&self, sql: &str) -> String {
        let sql = sql.replace("@.", &format!("{}.", self.deployments[0].schema));
        let server = &self.servers[self.primary.load(SeqCst)];
        eventually("the database", async || server.sql(&sql).await.ok()).await
    }

    /// The ledger's own check of its invariants, among them that what is reserved is what operations hold.
    pub async fn assert_doctor_is_content(&self) {
        self.deployments[0].run(&["doctor", "--principal", "agent"]).await.succeeds();
    }

    pub async fn assert_none_died(&self) {
        for replica in &self.replicas {
            let process = &mut replica.lock().await.process;
            assert!(process.is_running() && !process.logs().contains("panicked"));
        }
    }
}
