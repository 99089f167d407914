//! Finds PostgreSQL's installed binaries.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use nix::unistd::Uid;

use super::{PostgresError, Result, command};

const VARIABLE: &str = "ADCP_LEDGER_PG_BIN";
const OLDEST: u32 = 15;

/// Where packages put one folder per version, and how those folders' names start.
const PLACES: &[(&str, &str)] = &[
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql"),
    ("/Applications/Postgres.app/Contents/Versions", ""),
];

/// The folder of binaries for the major version that existing data needs, or else for any that we support.
pub(super) fn find(needed: Option<u32>) -> Result<PathBuf> {
    let fits = |dir: &PathBuf| major(dir).is_some_and(|found| needed.map_or(found >= OLDEST, |n| n == found));
    let wanted = needed.map_or(format!("PostgreSQL {OLDEST} or later"), |major| {
        format!("PostgreSQL {major}, which wrote the existing data,")
    });
    if let Some(dir) = env::var_os(VARIABLE).filter(|dir| !dir.is_empty()) {
        return fs::canonicalize(&dir).ok().filter(fits).ok_or_else(|| {
            let dir = dir.display();
            PostgresError::NotInstalled(format!("{wanted} is not in {dir}, the folder that {VARIABLE} names"))
        });
    }
    on_path().into_iter().chain(packaged()).find(fits).ok_or_else(|| {
        let advice = match install_command(needed) {
            Some(command) => format!("Install it with `{command}`"),
            None => "Install it".into(),
        };
        PostgresError::NotInstalled(format!(
            "{wanted} is not installed. {advice}, or set {VARIABLE} to the folder that holds `initdb` and `postgres`"
        ))
    })
}

/// The command for the first package manager that is on the path.
fn install_command(needed: Option<u32>) -> Option<String> {
    let version = |separator| needed.map(|major| format!("{separator}{major}")).unwrap_or_default();
    let sudo = if Uid::effective().is_root() { "" } else { "sudo " };
    let commands = [
        ("apt-get", format!("{sudo}apt-get install postgresql{}", version("-"))),
        ("dnf", format!("{sudo}dnf install postgresql{}-server", version(""))),
        ("zypper", format!("{sudo}zypper install postgresql{}-server", version(""))),
        ("pacman", format!("{sudo}pacman -S postgresql")),
        ("brew", format!("brew install postgresql@{}", needed.unwrap_or(17))),
        ("conda", format!("conda install -c conda-forge postgresql{}", version("="))),
    ];
    let path = env::var_os("PATH")?;
    let is_on_path = |program: &str| env::split_paths(&path).any(|dir| dir.join(program).is_file());
    commands.into_iter().find(|(program, _)| is_on_path(program)).map(|(_, command)| command)
}

/// Links are followed, since the other programs sit beside the real `postgres`.
fn on_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let programs = env::split_paths(&path).filter_map(|dir| fs::canonicalize(dir.join("postgres")).ok());
    programs.filter_map(|program| Some(program.parent()?.into())).collect()
}

fn packaged() -> impl Iterator<Item = PathBuf> {
    PLACES.iter().flat_map(|(parent, prefix)| {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let versions = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        let mut dirs: Vec<_> = versions.map(|entry| entry.path().join("bin")).collect();
        dirs.sort_by(|a, b| b.cmp(a));
        dirs
    })
}

fn major(dir: &Path) -> Option<u32> {
    let output = command(&dir.join("initdb")).arg("--version").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    let number = text.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    number.parse().ok().filter(|_| dir.join("postgres").is_file())
}
