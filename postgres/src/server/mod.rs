//! A private PostgreSQL server, run from the installed binaries.

mod binaries;
mod cluster;
mod membership;
mod owner;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use tempfile::TempDir;

pub use self::owner::check_owner;
use self::{cluster::Cluster, membership::Membership};

/// Long enough for crash recovery on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// The longest folder name that leaves room for the socket's own name on every Unix.
const MAX_SOCKET_DIR: usize = 85;

type Result<T, E = PostgresError> = std::result::Result<T, E>;

/// Why the private server could not do what was asked.
#[derive(Debug, thiserror::Error)]
pub enum PostgresError {
    /// No usable binaries. The text says what to install.
    #[error("{0}")]
    NotInstalled(String),
    /// Another user owns the data, as after a copy.
    #[error(
        "{} belongs to another user, so the private PostgreSQL cannot use it: run `sudo chown -R {user} {}`",
        path.display(), owner::quoted(path)
    )]
    WrongOwner {
        /// The folder.
        path: PathBuf,
        /// Who must own all of it.
        user: String,
    },
    /// A file or process operation failed.
    #[error("the private PostgreSQL cannot use {}: {cause}", path.display())]
    Io {
        /// What it was working on.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// PostgreSQL itself failed, or was asked for something that its settings rule out.
    #[error("the private PostgreSQL {0}")]
    Server(String),
}

/// Settings for a [`Postgres`]. They apply when this process is the one that starts the server.
#[derive(Debug, Clone, Default)]
pub struct PostgresBuilder {
    dir: Option<PathBuf>,
    tcp: bool,
    settings: Vec<String>,
}

impl PostgresBuilder {
    /// Keeps the data in `dir/postgres`. Without this it is temporary.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    /// Also listens on a loopback port, behind a random SCRAM password.
    pub fn tcp(mut self) -> Self {
        self.tcp = true;
        self
    }

    /// Sets a server parameter, such as `shared_buffers`.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push(format!("{name}={value}"));
        self
    }

    /// Starts the server, or attaches to the one that already runs in the folder.
    pub async fn start(self) -> Result<Postgres> {
        unblock(move || self.start_blocking()).await
    }

    /// The same as [`start`](Self::start), with no runtime: for a `LazyLock` that tests share.
    pub fn start_blocking(self) -> Result<Postgres> {
        self.open(None)
    }

    fn open(self, primary: Option<&Postgres>) -> Result<Postgres> {
        let (home, scratch) = match &self.dir {
            Some(dir) => {
                check_owner(dir)?;
                let home = std::path::absolute(dir.join("postgres")).at(dir)?;
                DirBuilder::new().recursive(true).mode(0o700).create(&home).at(&home)?;
                fs::set_permissions(&home, PermissionsExt::from_mode(0o700)).at(&home)?;
                (home, None)
            }
            None => {
                let scratch = private_dir(&std::env::temp_dir())?;
                (scratch.path().to_owned(), Some(scratch))
            }
        };
        let cluster = Cluster::at(home, self)?;
        let membership = Membership::join(&cluster)?;
        // From here the watchdog removes a temporary folder.
        let _ = scratch.map(TempDir::keep);
        let port = cluster.ensure_running(&membership, None, primary.map(|primary| &*primary.0))?;
        let shortcut = Shortcut::if_needed(&cluster.server_dir())?;
        let password = cluster.password()?;
        Ok(Postgres(Arc::new(Server { cluster, port, password, shortcut, membership })))
    }
}

/// A real PostgreSQL server with `fsync` on, which only its owner can reach.
///
/// Any number of processes may start one in the same folder: they share one server, which stops when the
/// last of them drops it or dies. It belongs to no async runtime, so it can live in a `static`.
#[derive(Clone)]
pub struct Postgres(Arc<Server>);

struct Server {
    cluster: Cluster,
    port: u16,
    password: String,
    shortcut: Option<Shortcut>,
    membership: Membership,
}

impl Postgres {
    /// Settings other than the defaults.
    pub fn builder() -> PostgresBuilder {
        PostgresBuilder::default()
    }

    /// A server whose data lives in `dir/postgres`, created on first use.
    pub async fn start(dir: &Path) -> Result<Self> {
        Self::builder().dir(dir).start().await
    }

    /// A server whose data is removed when it stops.
    pub async fn temporary() -> Result<Self> {
        Self::builder().start().await
    }

    /// The connection URL of the Unix socket. It holds no secret.
    pub fn url(&self) -> String {
        self.0.url()
    }

    /// The loopback connection URL, password included, if [`PostgresBuilder::tcp`] asked for one.
    pub fn tcp_url(&self) -> Option<String> {
        self.0.cluster.options.tcp.then(|| self.url_via(&format!("127.0.0.1:{}", self.0.port)))
    }

    /// A URL with this server's credentials and other `hosts`: a proxy, a pooler, or `a:1,b:2`.
    pub fn url_via(&self, hosts: &str) -> String {
        format!("postgresql://postgres:{}@{hosts}/postgres", self.0.password)
    }

    /// The TCP port, which also names the socket.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// The password of the user `postgres` over TCP.
    pub fn password(&self) -> &str {
        &self.0.password
    }

    /// The folder of `postgres`, `psql` and `pg_dump`.
    pub fn bin_dir(&self) -> &Path {
        &self.0.cluster.bin_dir
    }

    /// The file that the server logs to.
    pub fn log_file(&self) -> PathBuf {
        self.0.cluster.log_file()
    }

    /// Runs SQL through `psql` and returns the rows, unaligned and without headings.
    pub async fn sql(&self, sql: &str) -> Result<String> {
        let sql = sql.to_owned();
        self.with(move |server| server.sql(&sql)).await
    }

    /// Ends the server at once, with no checkpoint. The next start recovers from the write-ahead log.
    pub async fn crash(&self) -> Result<()> {
        self.with(|server| server.cluster.halt(Signal::SIGQUIT)).await
    }

    /// Shuts the server down cleanly.
    pub async fn stop(&self) -> Result<()> {
        self.with(|server| server.cluster.halt(Signal::SIGINT)).await
    }

    /// Starts the server again at the same address, stopping it first if it runs.
    pub async fn restart(&self) -> Result<()> {
        self.stop().await?;
        self.with(|server| server.cluster.ensure_running(&server.membership, Some(server.port), None))
            .await?;
        Ok(())
    }

    /// Starts the server again at the same address if it has died, and says whether it had.
    pub async fn revive(&self) -> Result<bool> {
        self.with(|server| server.cluster.revive(&server.membership, server.port)).await
    }

    /// Starts a temporary synchronous standby: from now on each commit here waits for it.
    /// This server must have been started with [`PostgresBuilder::tcp`].
    pub async fn standby(&self) -> Result<Self> {
        if !self.0.cluster.options.tcp {
            return Err(PostgresError::Server(
                "can feed a standby only if it is started with `tcp()`".into(),
            ));
        }
        let primary = self.clone();
        self.with(move |server| {
            let standby =
                PostgresBuilder { dir: None, ..server.cluster.options.clone() }.open(Some(&primary))?;
            server.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")?;
            server.sql("SELECT pg_reload_conf()")?;
            let query = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'";
            wait_for("its standby", || Ok((!server.sql(query)?.is_empty()).then_some(())))?;
            Ok(standby)
        })
        .await
    }

    /// Makes this standby a primary.
    pub async fn promote(&self) -> Result<()> {
        match self.sql("SELECT pg_promote(true, 300)").await?.as_str() {
            "t" => Ok(()),
            _ => Err(PostgresError::Server("was not promoted in time".into())),
        }
    }

    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&Server) -> T + Send + 'static) -> T {
        let server = self.0.clone();
        unblock(move || work(&server)).await
    }
}

impl std::fmt::Debug for Postgres {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Postgres").field(&self.url()).finish()
    }
}

impl Server {
    fn url(&self) -> String {
        let dir = self.shortcut.as_ref().map_or_else(|| self.cluster.server_dir(), |link| link.path.clone());
        format!("postgresql://postgres@{}:{}/postgres", dir.to_string_lossy().replace('/', "%2F"), self.port)
    }

    fn sql(&self, sql: &str) -> Result<String> {
        let psql = self.cluster.bin_dir.join("psql");
        let output = command(&psql).args(["-XAtqw", "-d", &self.url(), "-c", sql]).output().at(&psql)?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(PostgresError::Server(format!("refused a statement: {}", said.trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }
}

/// A short, plain path to a socket folder whose own is too long for a socket or would need quoting.
struct Shortcut {
    path: PathBuf,
    _dir: TempDir,
    _sweeper: io::PipeWriter,
}

impl Shortcut {
    fn if_needed(target: &Path) -> Result<Option<Self>> {
        let name = target.as_os_str().as_encoded_bytes();
        let plain = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(byte));
        if plain && name.len() <= MAX_SOCKET_DIR {
            return Ok(None);
        }
        let dir = private_dir(Path::new("/tmp"))?;
        let path = dir.path().join("socket");
        symlink(target, &path).at(&path)?;
        let (end, sweeper) = io::pipe().at(&path)?;
        let mut sweep = membership::shell(r#"exec >/dev/null 2>&1; read -r _; rm -rf "$1""#);
        membership::detach(sweep.arg(dir.path()).stdin(end))?;
        Ok(Some(Self { path, _dir: dir, _sweeper: sweeper }))
    }
}

fn private_dir(parent: &Path) -> Result<TempDir> {
    let mode = PermissionsExt::from_mode(0o700);
    tempfile::Builder::new().prefix("adcp-pg-").permissions(mode).tempdir_in(parent).at(parent)
}

/// A command that the caller's own PostgreSQL variables and locale cannot steer.
fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
    command.env("LC_ALL", "C").current_dir("/");
    command
}

fn open_lock(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).at(path)
}

/// The file, locked, unless someone holds it. A child that inherits the file holds the lock for its lifetime.
fn try_lock(path: &Path) -> Result<Option<File>> {
    let file = open_lock(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause).at(path),
    }
}

fn wait_for<T>(what: &str, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(found) = check()? {
            return Ok(found);
        }
        thread::sleep(Duration::from_millis(5));
    }
    Err(PostgresError::Server(format!("gave up waiting for {what}")))
}

async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| PostgresError::Io { path: path.into(), cause: cause.into() })
    }
}
