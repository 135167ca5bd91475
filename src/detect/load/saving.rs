//! Writes the datasets that have a `save` or `state` file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use crate::detect::RuleSet;
use crate::detect::parse::plain_entries;
use crate::detect::shared::Dataset;

impl RuleSet {
    /// Each is written whole or not at all, and the first error does not stop the others.
    pub fn save_datasets(&self) -> Result<()> {
        let outcomes = self.extras.datasets.iter().filter_map(|dataset| {
            let path = dataset.save_to.as_ref()?;
            Some(save(dataset, path).with_context(|| format!("cannot save the dataset {}", path.display())))
        });
        Vec::from_iter(outcomes).into_iter().collect()
    }
}

/// A file that is also read may have been edited, so it gets only what the rules have changed.
fn save(dataset: &Dataset, path: &Path) -> Result<()> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(".new");
    let changes = dataset.changes();
    let text = match (dataset.is_state && path.exists()).then(|| plain_entries(path, dataset.kind)) {
        None => dataset.to_text(),
        Some(_) if changes.is_empty() => return Ok(()),
        Some(Ok(entries)) => dataset.to_text_of(entries, &changes),
        Some(Err(cause)) => {
            write_like(path, draft.as_ref(), &dataset.to_text())?;
            return Err(anyhow!("{cause}; the set is in {}", draft.display()));
        }
    };
    write_like(path, draft.as_ref(), &text).and_then(|()| fs::rename(&draft, path))?;
    dataset.forget_changes(&changes);
    Ok(())
}

/// Gives the draft the permissions of the file that it is to replace, and puts it on the disk.
fn write_like(original: &Path, draft: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create(draft)?;
    if let Ok(original) = original.metadata() {
        file.set_permissions(original.permissions())?;
    }
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
