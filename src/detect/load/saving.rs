//! Writes the datasets that have a `save` or `state` file.

use std::path::Path;

use anyhow::{Context, Result, anyhow};

use crate::detect::RuleSet;
use crate::detect::parse::plain_entries;
use crate::detect::shared::Dataset;
use crate::model::file;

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
    let (changes, is_read) = (dataset.changes(), dataset.is_state && path.exists());
    if is_read && changes.is_empty() {
        return Ok(());
    }
    let text = match is_read.then(|| plain_entries(path, dataset.kind)) {
        None => dataset.to_text(),
        Some(Ok(entries)) => dataset.to_text_of(entries, &changes),
        Some(Err(cause)) => {
            let draft = file::draft(path, dataset.to_text().as_bytes())?;
            return Err(anyhow!("{cause}; the set is in {}", draft.display()));
        }
    };
    file::replace(path, text.as_bytes())?;
    dataset.forget_changes(&changes);
    Ok(())
}
