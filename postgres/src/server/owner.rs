//! Data that was copied with the wrong owner, which PostgreSQL would report in its own terms.

use std::{fs, io::ErrorKind, os::unix::fs::MetadataExt, path::Path};

use nix::unistd::{Uid, User};

use super::{PostgresError, Result};

/// Fails, naming the command that mends it, if another user owns the data that [`Postgres::start`](super::Postgres::start)
/// would use in `dir`. Root may use anyone's.
pub fn check_owner(dir: &Path) -> Result<()> {
    let us = Uid::effective();
    let is_foreign = match fs::metadata(dir.join("postgres")) {
        Ok(home) => home.uid() != us.as_raw(),
        Err(error) => error.kind() == ErrorKind::PermissionDenied && dir.exists(),
    };
    if is_foreign && !us.is_root() { Err(wrong_owner(dir, us)) } else { Ok(()) }
}

/// Fails unless `user` owns all of `dir`.
pub(super) fn check_all(dir: &Path, user: Uid) -> Result<()> {
    fn is_foreign(path: &Path, user: Uid) -> bool {
        let inside = || fs::read_dir(path).into_iter().flatten().flatten();
        fs::symlink_metadata(path).is_ok_and(|it| {
            it.uid() != user.as_raw()
                || (it.is_dir() && inside().any(|entry| is_foreign(&entry.path(), user)))
        })
    }
    if is_foreign(dir, user) { Err(wrong_owner(dir, user)) } else { Ok(()) }
}

fn wrong_owner(dir: &Path, uid: Uid) -> PostgresError {
    let user = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    PostgresError::WrongOwner { path: dir.into(), user }
}

/// A path as one word of a shell command.
pub(super) fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
