//! Files that only their owner can read, created whole and never overwritten.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::Context;

/// Creates a file with mode 0600 unless it exists, and says whether it did. Of several processes one
/// wins, and none ever sees part of the content.
pub fn create(path: &Path, content: &str) -> anyhow::Result<bool> {
    let attempt = || -> io::Result<bool> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(path) {
            Ok(_) => File::open(folder)?.sync_all().map(|()| true),
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(failed) => Err(failed.error),
        }
    };
    attempt().with_context(|| format!("cannot create {}", path.display()))
}

/// Creates a folder with mode 0700 that Git ignores. One that exists is left as it is.
pub fn create_private_dir(path: &Path) -> anyhow::Result<()> {
    if !path.is_dir() {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        created.with_context(|| format!("cannot create {}", path.display()))?;
        create(&path.join(".gitignore"), "*\n")?;
    }
    Ok(())
}
