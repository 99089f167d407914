//! Creates, starts and stops the server in one folder.
//!
//! ```text
//! home/               ours alone: locks and the log
//! home/server/        the server's user's: socket, password, pid
//! home/server/data/
//! ```

use std::{
    fs::{self, DirBuilder, File},
    net::{Ipv4Addr, TcpListener},
    os::unix::{
        fs::{DirBuilderExt, MetadataExt, lchown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, Uid, User},
};

use super::{
    At, PostgresBuilder, PostgresError, Result, Server, binaries,
    membership::{Membership, detach, gate, shell},
    owner, try_lock, wait_for,
};

/// Runs a program with the server's folder open as descriptor 9. The pid file exists for as long as the
/// program does, and standard output, a share in the server, is given up only once it is written.
const SUPERVISOR: &str = r#"
exec 9<&0 </dev/null
dir=$1; shift
"$@" >&2 &
echo $! > "$dir/pid"
exec >&2
wait $!; status=$?
rm -f "$dir/pid"
exit $status
"#;

const DEFAULT_PORT: u16 = 5432;
const PORT_ATTEMPTS: usize = 3;
const MAX_LOG_BYTES: u64 = 8 << 20;

pub(super) struct Cluster {
    pub(super) home: PathBuf,
    pub(super) bin_dir: PathBuf,
    pub(super) options: PostgresBuilder,
    /// Whom the server runs as when we are root, which PostgreSQL refuses to be.
    user: Option<User>,
}

impl Cluster {
    pub(super) fn at(home: PathBuf, options: PostgresBuilder) -> Result<Self> {
        let version = fs::read_to_string(home.join("server/data/PG_VERSION")).ok();
        let bin_dir = binaries::find(version.and_then(|text| text.trim().parse().ok()))?;
        let user = Uid::effective().is_root().then(|| unprivileged_user(&home)).transpose()?;
        Ok(Self { home, bin_dir, options, user })
    }

    pub(super) fn is_temporary(&self) -> bool {
        self.options.dir.is_none()
    }

    pub(super) fn server_dir(&self) -> PathBuf {
        self.home.join("server")
    }

    pub(super) fn log_file(&self) -> PathBuf {
        self.home.join("postgres.log")
    }

    pub(super) fn password(&self) -> Result<String> {
        let path = self.server_dir().join("password");
        fs::read_to_string(&path).at(&path)
    }

    /// The log, locked, if no server process is alive: each one holds it as its standard error.
    /// Pid files are then stale, and are removed before their numbers can be taken for someone else's.
    pub(super) fn claim(&self) -> Result<Option<File>> {
        let log = try_lock(&self.log_file())?;
        if log.is_some() {
            let entries = fs::read_dir(self.server_dir()).into_iter().flatten().flatten();
            let sockets = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(".s.PGSQL"));
            let pids = ["pid", "data/postmaster.pid"].map(|name| self.server_dir().join(name));
            for stale in sockets.map(|entry| entry.path()).chain(pids) {
                let _ = fs::remove_file(stale);
            }
        }
        Ok(log)
    }

    /// Returns the port of a ready server, after creating and starting it as needed.
    pub(super) fn ensure_running(
        &self,
        us: &Membership,
        port: Option<u16>,
        primary: Option<&Server>,
    ) -> Result<u16> {
        let _gate = gate(&self.home)?;
        let mut launches = if self.options.tcp && port.is_none() { PORT_ATTEMPTS } else { 1 };
        wait_for("the server to be ready", || {
            let Some(log) = self.claim()? else { return self.ready_port() };
            launches = launches.checked_sub(1).ok_or_else(|| self.failure("did not start"))?;
            if log.metadata().is_ok_and(|file| file.len() > MAX_LOG_BYTES) {
                log.set_len(0).at(&self.home)?;
            }
            if self.server_dir().join("data").exists() {
                owner::check_all(
                    &self.server_dir(),
                    self.user.as_ref().map_or_else(Uid::effective, |user| user.uid),
                )?;
            } else {
                self.create(us, &log, primary)?;
            }
            let port = port.unwrap_or_else(|| if self.options.tcp { free_port() } else { DEFAULT_PORT });
            self.launch(us, &log, port).map(|()| None)
        })
    }

    /// It never creates the data anew: an empty database in place of a lost one would hide the loss.
    pub(super) fn revive(&self, us: &Membership, port: u16) -> Result<bool> {
        if !self.server_dir().join("data").exists() {
            return Err(PostgresError::Server(format!("has lost its data in {}", self.home.display())));
        }
        let is_dead = {
            let _gate = gate(&self.home)?;
            self.claim()?.is_some()
        };
        if is_dead {
            self.ensure_running(us, Some(port), None)?;
        }
        Ok(is_dead)
    }

    pub(super) fn halt(&self, signal: Signal) -> Result<()> {
        let _gate = gate(&self.home)?;
        if self.claim()?.is_none() {
            let pid = fs::read_to_string(self.server_dir().join("pid")).ok();
            if let Some(pid) = pid.and_then(|text| text.trim().parse().ok()).filter(|pid| *pid > 1) {
                let _ = kill(Pid::from_raw(pid), signal);
            }
        }
        wait_for("the server to stop", || self.claim()).map(drop)
    }

    fn ready_port(&self) -> Result<Option<u16>> {
        let text = fs::read_to_string(self.server_dir().join("data/postmaster.pid")).unwrap_or_default();
        match text.lines().map(str::trim).collect::<Vec<_>>()[..] {
            [_, _, _, _, _, "", _, "ready"] if self.options.tcp => {
                Err(PostgresError::Server("is already running in that folder without TCP".into()))
            }
            [_, _, _, port, _, _, _, "ready"] => Ok(port.parse().ok()),
            _ => Ok(None),
        }
    }

    /// Builds the data under another name, so that a half-made cluster is never taken for a whole one.
    fn create(&self, us: &Membership, log: &File, primary: Option<&Server>) -> Result<()> {
        let dir = self.server_dir();
        DirBuilder::new().recursive(true).mode(0o700).create(&dir).at(&dir)?;
        let _ = fs::remove_dir_all(dir.join("new"));
        let password =
            primary.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), |p| p.password.clone());
        fs::write(dir.join("password"), &password).at(&dir)?;
        if let Some(user) = &self.user {
            for path in [&dir.join("password"), &dir] {
                lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).at(path)?;
            }
        }
        let mut command =
            self.supervised(if primary.is_some() { "pg_basebackup" } else { "initdb" }, us, log)?;
        match primary {
            Some(primary) => command
                .args(["-h", "127.0.0.1", "-p", &primary.port.to_string(), "-w", "-R", "--checkpoint=fast"])
                .env("PGPASSWORD", password),
            None => command
                .args(["--auth-local=trust", "--auth-host=scram-sha-256", "--encoding=UTF8", "--no-locale"])
                .arg("--pwfile")
                .arg(self.inside().join("password")),
        };
        command.args(["-U", "postgres", "-D"]).arg(self.inside().join("new"));
        command.args(self.is_temporary().then_some("--no-sync"));
        if !command.status().at(&self.bin_dir)?.success() {
            return Err(self.failure("could not be created"));
        }
        fs::rename(dir.join("new"), dir.join("data")).at(&dir)?;
        File::open(&dir).and_then(|dir| dir.sync_all()).at(&dir)
    }

    fn launch(&self, us: &Membership, log: &File, port: u16) -> Result<()> {
        let mut command = self.supervised("postgres", us, log)?;
        let host = if self.options.tcp { "127.0.0.1" } else { "" };
        // The socket's folder is named from the data folder, so neither its length nor its parents matter.
        command.arg("-D").arg(self.inside().join("data")).args([
            "-k",
            "..",
            "-h",
            host,
            "-p",
            &port.to_string(),
        ]);
        let defaults = ["fsync=on", "max_connections=300", "logging_collector=off"];
        for setting in defaults.into_iter().chain(self.options.settings.iter().map(String::as_str)) {
            command.args(["-c", setting]);
        }
        detach(&mut command)
    }

    fn supervised(&self, program: &str, us: &Membership, log: &File) -> Result<Command> {
        let dir = self.server_dir();
        let mut command = shell(SUPERVISOR);
        command.arg(self.inside()).arg(self.bin_dir.join(program));
        command.stdin(File::open(&dir).at(&dir)?).stdout(us.share()?).stderr(log.try_clone().at(&dir)?);
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).env("HOME", &user.dir);
        }
        Ok(command)
    }

    /// The server's folder as the server sees it. Another user cannot walk down to it through our
    /// folders, but can reach it through a descriptor that we opened.
    fn inside(&self) -> PathBuf {
        if self.user.is_some() { "/proc/self/fd/9".into() } else { self.server_dir() }
    }

    fn failure(&self, what: &str) -> PostgresError {
        let log = fs::read(self.log_file()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().filter(|line| !line.is_empty()).collect();
        let tail = lines[lines.len().saturating_sub(4)..].join("\n");
        let tail = tail.replace(&*self.inside().to_string_lossy(), &self.server_dir().to_string_lossy());
        PostgresError::Server(format!("in {} {what}:\n{tail}", self.home.display()))
    }
}

/// The owner of existing data, else an account with nothing to lose.
fn unprivileged_user(home: &Path) -> Result<User> {
    if !Path::new("/proc/self/fd").exists() {
        return Err(PostgresError::Server(
            "runs as root only where /proc exists; run as another user".into(),
        ));
    }
    let owner = fs::metadata(home.join("server/data")).ok().map(|data| Uid::from_raw(data.uid()));
    let owner = owner.filter(|uid| !uid.is_root()).and_then(|uid| User::from_uid(uid).ok()?);
    let named = || ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?);
    owner.or_else(named).ok_or_else(|| {
        PostgresError::Server("cannot run as root, and there is no user `postgres` or `nobody`".into())
    })
}

/// A free port below the ephemeral range, where no outgoing connection can take it during a restart.
fn free_port() -> u16 {
    let mut ports = (0..100).map(|_| rand::random_range(20_000..32_000));
    ports.find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).unwrap_or(DEFAULT_PORT)
}
