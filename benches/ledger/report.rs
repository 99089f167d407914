//! Markdown on standard output. Progress goes to standard error.

use std::{fs, time::Duration};

use anyhow::Result;

use crate::{
    Bench,
    meter::{Figure, Round, quantile},
    payloads,
};

/// Prints a table, unless it is empty. The first column is text, and the others are set to the right.
pub fn table(title: &str, headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let mut rows: Vec<_> = rows.into_iter().collect();
    if rows.is_empty() {
        return;
    }
    rows.insert(0, headings.iter().map(|&heading| heading.into()).collect());
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..headings.len()).map(widest).collect();
    let rule = |(column, width): (usize, &usize)| "-".repeat(width - 1) + if column == 0 { "-" } else { ":" };
    rows.insert(1, widths.iter().enumerate().map(rule).collect());
    println!("\n## {title}\n");
    for row in rows {
        let pad = |(column, (cell, width)): (usize, (&String, &usize))| match column {
            0 => format!("{cell:<width$}"),
            _ => format!("{cell:>width$}"),
        };
        println!("| {} |", row.iter().zip(&widths).enumerate().map(pad).collect::<Vec<_>>().join(" | "));
    }
}

/// Three significant digits or all the whole ones, and a dash for what was not measured.
pub fn number(value: f64) -> String {
    match value {
        _ if !value.is_finite() => "-".into(),
        0.0 => "0".into(),
        100.0.. => format!("{value:.0}"),
        _ => format!("{value:.*}", (2.0 - value.log10().floor()).min(4.0) as usize),
    }
}

/// A name and its numbers.
pub fn row(name: &str, values: impl IntoIterator<Item = f64>) -> Vec<String> {
    std::iter::once(name.into()).chain(values.into_iter().map(number)).collect()
}

pub fn megabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e6
}

/// Rates and costs, a row for each figure.
pub fn figures<'a>(title: &str, figures: impl IntoIterator<Item = &'a Figure>) {
    let headings = [
        "",
        "Per second",
        "Range",
        "p50 ms",
        "p99 ms",
        "Own CPU µs/op",
        "PostgreSQL µs/op",
        "Generator µs/op",
        "Commits/op",
        "WAL KB/op",
        "Peak RSS MB",
    ];
    let row = |figure: &Figure| {
        let total = figure.total();
        let each = |amount: f64| number(amount / total.operations as f64);
        let cpu = |time: Duration| each(time.as_secs_f64() * 1e6);
        let rate = |share| number(quantile(figure.rounds.iter().map(Round::rate), share));
        let if_apart = |cell| if total.peak_rss > 0 { cell } else { "-".into() };
        vec![
            figure.name.clone(),
            number(figure.rate()),
            format!("{} to {}", rate(0.0), rate(1.0)),
            number(figure.latency(0.5)),
            number(figure.latency(0.99)),
            cpu(total.contender_cpu),
            cpu(total.postgres_cpu),
            if_apart(cpu(total.generator_cpu)),
            each(total.commits as f64),
            each(total.wal_bytes as f64 / 1e3),
            if_apart(number(megabytes(total.peak_rss))),
        ]
    };
    table(title, &headings, figures.into_iter().map(row));
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// Shown for what it says, with nothing to meet.
    None,
}

/// Measured values beside their targets.
#[derive(Default)]
pub struct Targets(Vec<Vec<String>>);

impl Targets {
    pub fn add(&mut self, what: &str, value: f64, unit: &str, goal: Goal) {
        let (target, is_met) = match goal {
            Goal::AtLeast(least) => (format!("at least {least}{unit}"), Some(value >= least)),
            Goal::AtMost(most) => (format!("at most {most}{unit}"), Some(value <= most)),
            Goal::None => (String::new(), None),
        };
        let verdict = is_met.map_or("", |is_met| if is_met { "met" } else { "missed" });
        self.0.push(vec![what.into(), number(value) + unit, target, verdict.into()]);
    }

    /// Adds the ratio of two rates, if both were measured.
    pub fn ratio(&mut self, what: &str, ours: Option<&Figure>, theirs: Option<&Figure>, goal: Goal) {
        if let Some((ours, theirs)) = ours.zip(theirs) {
            self.add(what, ours.rate() / theirs.rate(), "×", goal);
        }
    }

    pub fn print(self, title: &str) {
        table(title, &["", "Measured", "Target", ""], self.0);
    }
}

/// The hardware, the server's settings and the load.
pub async fn setting(bench: &Bench) -> Result<()> {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let line = text.lines().find(|line| line.starts_with(name)).and_then(|line| line.split_once(':'));
        line.map_or("unknown", |(_, value)| value.trim()).to_owned()
    };
    let memory = field("/proc/meminfo", "MemTotal").trim_end_matches(" kB").parse().unwrap_or(f64::NAN);
    let (cores, model) = (std::thread::available_parallelism()?, field("/proc/cpuinfo", "model name"));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let query = "select current_setting('server_version'), string_agg(name || '=' || current_setting(name), ', ')
                 from pg_settings where name in ('fsync', 'synchronous_commit')
                    or source = 'command line' and name not in ('port', 'listen_addresses',
                                                                'unix_socket_directories', 'logging_collector')";
    let server = bench.cluster.sql.query_one(query, &[]).await?;
    let (args, (request, result)) = (&bench.args, payloads::sample()?);

    println!("# Benchmark\n");
    println!("- {cores} cores of {model}, {:.0} GiB, Linux {}", memory / 1048576.0, kernel.trim());
    println!("- PostgreSQL {} over loopback TCP: {}", server.get::<_, &str>(0), server.get::<_, &str>(1));
    println!("- A lone commit takes {} ms", number(commit_millis(bench).await?));
    println!(
        "- {} clients; a request of {} bytes and a result of {}",
        args.clients,
        request.len(),
        result.len()
    );
    println!("- Medians of {} rounds of about {} s, after a warm-up", args.rounds, args.seconds);
    if cfg!(debug_assertions) {
        println!("- **This is a debug build, so its figures mean nothing.**");
    }
    Ok(())
}

/// The disk's part in every latency.
async fn commit_millis(bench: &Bench) -> Result<f64> {
    bench.cluster.execute("create schema probe; create table probe.commits ()").await?;
    let times = crate::meter::repeat(101, async || {
        bench.cluster.execute("insert into probe.commits default values").await
    });
    let median = quantile(times.await?, 0.5);
    bench.cluster.drop_schema("probe").await?;
    Ok(median)
}
