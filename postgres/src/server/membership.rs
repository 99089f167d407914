//! Keeps a server alive for exactly as long as some process uses it.
//!
//! Each user holds a named pipe open for writing, and one shell reads it. The kernel closes the pipe
//! however a user ends, so end of file means that the last one has gone.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use nix::{sys::stat::Mode, unistd::mkfifo};

use super::{At, Result, cluster::Cluster, command, open_lock, try_lock, wait_for};

/// Answers each newcomer, then stops the server. Its standard output is the lock that shows it alive.
const WATCHDOG: &str = r#"
trap '' HUP INT TERM
while read -r _; do : > "$1/welcome"; done
while read -r pid < "$1/server/pid" && kill -s "$2" "$pid"; do sleep 0.02; done
if [ "$2" = QUIT ]; then rm -rf "$1"; fi
"#;

/// This process's share in a server.
pub(super) struct Membership {
    home: PathBuf,
    pipe: Option<File>,
    presence: File,
}

impl Membership {
    pub(super) fn join(cluster: &Cluster) -> Result<Self> {
        let home = &cluster.home;
        let _gate = gate(home)?;
        let (path, welcome) = (home.join("users"), home.join("welcome"));
        if !path.exists() {
            mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR).at(&path)?;
        }
        let mut pipe = File::options().read(true).write(true).open(&path).at(&path)?;
        let presence = open_lock(&home.join("users.lock"))?;
        presence.lock_shared().at(home)?;

        // A watchdog that answers has seen us, so it will stay. One that does not is on its way out.
        let _ = fs::remove_file(&welcome);
        pipe.write_all(b"\n").at(&path)?;
        let vacancy = wait_for("the previous server to stop", || {
            let vacancy = try_lock(&home.join("watchdog.lock"))?;
            Ok((vacancy.is_some() || welcome.exists()).then_some(vacancy))
        })?;
        if let Some(lock) = vacancy {
            cluster.claim()?;
            let signal = if cluster.is_temporary() { "QUIT" } else { "INT" };
            let users = File::open(&path).at(&path)?;
            detach(shell(WATCHDOG).arg(home).arg(signal).stdin(users).stdout(lock).stderr(Stdio::null()))?;
        }
        Ok(Self { home: home.clone(), pipe: Some(pipe), presence })
    }

    /// A share for a child, which keeps the watchdog waiting until the child closes it.
    pub(super) fn share(&self) -> Result<Stdio> {
        self.pipe.as_ref().map_or(Ok(Stdio::null()), |pipe| pipe.try_clone().map(Stdio::from).at(&self.home))
    }

    /// The last user waits for the server to stop, so that the folder is at rest when it returns.
    fn leave(&mut self) -> Result<()> {
        let _gate = gate(&self.home)?;
        let watchdog = open_lock(&self.home.join("watchdog.lock"))?;
        self.presence.unlock().at(&self.home)?;
        let last = self.presence.try_lock().is_ok();
        self.pipe = None;
        if last {
            self.presence.unlock().at(&self.home)?;
            wait_for("the server to stop", || Ok(watchdog.try_lock().ok()))?;
        }
        Ok(())
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Err(error) = self.leave() {
            tracing::debug!(%error, "left the private PostgreSQL without seeing it stop");
        }
    }
}

/// The lock under which users come and go, and start and stop the server.
pub(super) fn gate(home: &Path) -> Result<File> {
    let gate = open_lock(&home.join("gate.lock"))?;
    gate.lock().at(home)?;
    Ok(gate)
}

/// A script in a process group of its own, so that Ctrl-C reaches only its parent, which may still need it.
pub(super) fn shell(script: &str) -> Command {
    let mut shell = command(Path::new("/bin/sh"));
    shell.args(["-c", script, "adcp-ledger-postgres"]).process_group(0);
    shell
}

/// Starts a child that may outlive us, and reaps it if it does not.
pub(super) fn detach(command: &mut Command) -> Result<()> {
    let mut child = command.spawn().at(Path::new("/bin/sh"))?;
    thread::spawn(move || child.wait());
    Ok(())
}
