//! The practical limit: a lifecycle's four commits as bare prepared statements, 32 operations in each.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use tokio_postgres::{Client, Statement};

use crate::{
    Bench,
    cluster::connect,
    meter::{Figure, Round, crowd},
    payloads,
    tally::Batch,
};

const PER_STATEMENT: usize = 32;

const TABLES: &str = "
    create schema bare;
    create table bare.operations (
        id text collate \"C\" primary key, state text not null, task_id text, request bytea not null, result bytea
    ) with (toast_tuple_target = 8160);
    create table bare.outbox (id text collate \"C\" primary key)";

const STATEMENTS: [&str; 4] = [
    "insert into bare.operations (id, state, request) select unnest($1::text[]), 'staged', unnest($2::bytea[])",
    "update bare.operations set state = 'submitted', task_id = 'task-' || id where id = any ($1) and state = 'staged'",
    "with settled as (
         update bare.operations o set state = 'completed', result = d.result
         from (select unnest($1::text[]) as id, unnest($2::bytea[]) as result) d
         where o.id = d.id and o.state = 'submitted' returning o.id)
     insert into bare.outbox select id from settled",
    "delete from bare.outbox e where id = any ($1) returning (select result from bare.operations o where o.id = e.id)",
];

/// The plans are made while the tables are empty, and must still use the indexes.
const PLANNING: &str = "set enable_seqscan = off; set enable_hashjoin = off; set enable_mergejoin = off";

#[derive(Clone, Copy)]
struct Connections(usize);

impl fmt::Display for Connections {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Bare SQL, {PER_STATEMENT} operations a statement, connections: {}", self.0)
    }
}

struct Session {
    client: Client,
    statements: Vec<Statement>,
    payloads: (String, String),
}

impl Session {
    async fn open(url: &str) -> Result<Arc<Self>> {
        let (client, mut statements) = (connect(url).await?, Vec::new());
        client.batch_execute(PLANNING).await?;
        for statement in STATEMENTS {
            statements.push(client.prepare(statement).await?);
        }
        Ok(Arc::new(Self { client, statements, payloads: payloads::sample()? }))
    }

    /// Returns how many results came out of the outbox.
    async fn lifecycles(&self, ids: Vec<String>) -> Result<usize> {
        let Self { client, statements, payloads: (request, result) } = self;
        client.execute(&statements[0], &[&ids, &vec![request.as_bytes(); ids.len()]]).await?;
        client.execute(&statements[1], &[&ids]).await?;
        client.execute(&statements[2], &[&ids, &vec![result.as_bytes(); ids.len()]]).await?;
        let events = client.query(&statements[3], &[&ids]).await?;
        Ok(events.iter().filter(|event| event.get::<_, &[u8]>(0).len() == result.len()).count())
    }
}

async fn round(bench: &Bench, sessions: &[Arc<Session>], count: usize) -> Result<Round> {
    let (batch, published) = (Batch::new("bare", count), Arc::new(AtomicUsize::new(0)));
    let mut turns = sessions.iter().cloned();
    let work = crowd(sessions.len(), count.div_ceil(PER_STATEMENT), |groups| {
        let (session, batch, published) = (turns.next().expect("one each"), batch.clone(), published.clone());
        async move {
            for first in groups.map(|group| group * PER_STATEMENT) {
                let ids = (first..count).take(PER_STATEMENT).map(|n| batch.id(n)).collect();
                published.fetch_add(session.lifecycles(ids).await?, Relaxed);
            }
            Ok(Vec::new())
        }
    });
    let round = bench.meter(&[], count, work).await?;
    let query = format!(
        "select count(*) from bare.operations where state = 'completed' and {}",
        batch.in_column("id")
    );
    let (settled, published) = (bench.cluster.number(&query).await?, published.load(Relaxed));
    ensure!(
        (settled, published) == (count, count),
        "of {count}, {settled} settled and {published} were published"
    );
    Ok(round)
}

async fn with_sessions<T>(
    bench: &Bench,
    connections: Connections,
    work: impl AsyncFnOnce(&[Arc<Session>]) -> Result<T>,
) -> Result<T> {
    bench.cluster.execute(TABLES).await?;
    let mut sessions = Vec::new();
    for _ in 0..connections.0 {
        sessions.push(Session::open(&bench.cluster.url).await?);
    }
    let output = work(&sessions).await?;
    bench.cluster.drop_schema("bare").await?;
    Ok(output)
}

pub async fn measure(bench: &Bench) -> Result<Figure> {
    let trial = async |connections| {
        with_sessions(bench, connections, async |all| bench.trial(async |n| round(bench, all, n).await).await)
            .await
    };
    let best = bench.best(&[1, 2, 4, 8].map(Connections), trial).await?;
    with_sessions(bench, best, async |all| {
        bench.measure(&best.to_string(), async |n| round(bench, all, n).await).await
    })
    .await
}
