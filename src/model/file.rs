//! Writes files whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Writes what is to replace a file beside it, with the same permissions, and returns where.
pub fn draft(original: &Path, bytes: &[u8]) -> io::Result<PathBuf> {
    let path = original.with_added_extension("new");
    let mut file = File::create(&path)?;
    if let Ok(original) = original.metadata() {
        file.set_permissions(original.permissions())?;
    }
    file.write_all(bytes)?;
    file.sync_all().map(|()| path)
}

pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::rename(draft(path, bytes)?, path)
}

#[test]
fn a_replaced_file_keeps_its_permissions() -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("seen.txt");
    replace(&path, b"old")?;
    fs::set_permissions(&path, PermissionsExt::from_mode(0o604))?;
    replace(&path, b"new")?;
    assert_eq!((fs::read(&path)?, path.metadata()?.permissions().mode() & 0o777), (b"new".into(), 0o604));
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}
