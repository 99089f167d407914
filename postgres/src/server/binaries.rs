//! Finds PostgreSQL's installed binaries.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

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
        PostgresError::NotInstalled(format!(
            "{wanted} is not installed. Install it with `apt install postgresql`, `dnf install \
             postgresql-server` or `brew install postgresql@17`, or set {VARIABLE} to the folder that \
             holds `initdb` and `postgres`"
        ))
    })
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
