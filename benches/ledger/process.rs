//! Child processes, and what `/proc` says that they cost.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{ChildStdout, Command},
};

/// Linux reports CPU time in hundredths of a second, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pid(pub i32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id().cast_signed())
    }

    /// The fields of `stat`, by their numbers in proc(5). A process that has gone has none.
    fn stat(self, fields: std::ops::RangeInclusive<usize>) -> Option<u32> {
        let text = fs::read_to_string(format!("/proc/{}/stat", self.0)).ok()?;
        let numbered = (3..).zip(text.rsplit_once(')')?.1.split_whitespace());
        numbered.filter(|(n, _)| fields.contains(n)).map(|(_, field)| field.parse::<u32>().ok()).sum()
    }

    pub fn parent(self) -> Option<Self> {
        self.stat(4..=4).map(|pid| Self(pid.cast_signed()))
    }

    /// This process and its children.
    fn family(self) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self));
        all.filter(move |pid| *pid == self || pid.parent() == Some(self))
    }

    /// User and system time of this process alone.
    pub fn cpu(self) -> Duration {
        TICK * self.stat(14..=15).unwrap_or(0)
    }

    /// The same with its children, living and dead.
    pub fn family_cpu(self) -> Duration {
        loop {
            let (reaped, ticks) =
                (self.stat(16..=17), self.family().filter_map(|pid| pid.stat(14..=17)).sum());
            // A child that was reaped during the count may have been missed.
            if reaped == self.stat(16..=17) {
                return TICK * ticks;
            }
        }
    }

    /// The most bytes that it has had resident.
    /// A size in its `status`, in bytes.
    fn memory(self, name: &str) -> Option<usize> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        Some(status.split_once(name)?.1.split_whitespace().next()?.parse::<usize>().ok()? << 10)
    }

    fn peak_rss(self) -> Option<usize> {
        self.memory("VmHWM:")
    }
}

/// The sum of the peaks of some processes and their children. They share the pages of their program, which count once.
pub fn peak_rss(processes: &[Pid]) -> usize {
    let sizes = |pid: Pid| pid.peak_rss().zip(pid.memory("RssFile:"));
    let all: Vec<_> = processes.iter().flat_map(|pid| pid.family()).filter_map(sizes).collect();
    let own: usize = all.iter().map(|(peak, mapped)| peak.saturating_sub(*mapped)).sum();
    own + all.iter().map(|(_, mapped)| *mapped).max().unwrap_or(0)
}

/// A child that is stopped when dropped.
pub struct Child {
    pub pid: Pid,
    child: tokio::process::Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Child {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        let pid = Pid(child.id().context("the child has gone")?.cast_signed());
        let lines = BufReader::new(child.stdout.take().context("the child has no output")?).lines();
        Ok(Self { pid, child, lines })
    }

    pub async fn tell(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("the child has no input")?;
        Ok(input.write_all(format!("{line}\n").as_bytes()).await?)
    }

    /// Waits for it to print `word`. Workers that share an output may run their lines together.
    pub async fn hear(&mut self, word: &str, times: usize) -> Result<()> {
        let mut heard = 0;
        while heard < times {
            let line = self.lines.next_line().await?;
            heard += line.with_context(|| format!("a child ended before {word:?}"))?.matches(word).count();
        }
        Ok(())
    }

    /// Asks every millisecond until `is_ready`, and fails if the child ends first.
    pub async fn until(&mut self, mut is_ready: impl AsyncFnMut() -> bool) -> Result<()> {
        let started = Instant::now();
        while !is_ready().await {
            ensure!(self.child.try_wait()?.is_none(), "a child ended before it was ready");
            ensure!(started.elapsed() < Duration::from_secs(60), "a child was not ready in a minute");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}

impl Drop for Child {
    /// SIGTERM comes first, so that a supervisor can stop its own workers.
    fn drop(&mut self) {
        let started = Instant::now();
        let mut is_alive = || matches!(self.child.try_wait(), Ok(None));
        if is_alive() && kill(nix::unistd::Pid::from_raw(self.pid.0), Signal::SIGTERM).is_ok() {
            while is_alive() && started.elapsed() < Duration::from_secs(15) {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

/// Runs a command to a successful end. Returns its CPU time, and its peak RSS as last seen.
pub async fn run(command: &mut Command) -> Result<(Duration, usize)> {
    let reaped = || TICK * Pid::own().stat(16..=17).unwrap_or(0);
    let (before, mut peak_rss) = (reaped(), 0);
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let pid = Pid(child.id().context("the child has gone")?.cast_signed());
    let mut ended = std::pin::pin!(child.wait_with_output());
    loop {
        if let Ok(output) = tokio::time::timeout(TICK, &mut ended).await {
            let output = output?;
            ensure!(
                output.status.success(),
                "{}: {}",
                output.status,
                String::from_utf8_lossy(&output.stderr)
            );
            return Ok((reaped() - before, peak_rss));
        }
        peak_rss = pid.peak_rss().unwrap_or(peak_rss);
    }
}

/// A free loopback address, below the ephemeral ports so that no outgoing connection takes it first.
pub fn free_address() -> Result<SocketAddr> {
    let candidates = (0..100).map(|_| SocketAddr::from(([127, 0, 0, 1], rand::random_range(10_000..20_000))));
    candidates.into_iter().find(|address| TcpListener::bind(address).is_ok()).context("no port is free")
}
