//! Reads the files of IP reputation.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use ahash::AHashMap;

use super::{LoadError, each_setting, read};
use crate::config::Config;
use crate::detect::shared::Reputations;

const MAX_SCORE: u8 = 127;

/// By the category's short name.
pub fn load(
    config: &Config,
    fingerprint: &mut impl Hasher,
) -> Result<AHashMap<String, Arc<Reputations>>, LoadError> {
    let mut categories = AHashMap::<u8, (String, Reputations)>::new();
    if let Some(path) = &config.reputation_categories_file {
        each_setting(path, &read(path)?, |text| {
            let mut fields = text.split(',').map(str::trim);
            let category = fields.next().and_then(|number| number.parse().ok()).zip(fields.next());
            let (number, name) = category.ok_or("a category is written NUMBER,NAME,DESCRIPTION")?;
            categories.insert(number, (name.into(), Reputations::default()));
            Ok(())
        })?;
    }
    for file in &config.reputation_files {
        let path = config.default_reputation_path.clone().unwrap_or_default().join(file);
        each_setting(&path, &read(&path)?, |text| {
            text.hash(fingerprint);
            let mut fields = text.split(',').map(str::trim);
            let [hosts, number, score] = [(); 3].map(|()| fields.next().unwrap_or_default());
            let hosts = hosts.parse().or_else(|_| hosts.parse::<IpAddr>().map(Into::into)).ok();
            let entry = hosts.zip(score.parse().ok().filter(|&score| score <= MAX_SCORE));
            let (hosts, score) =
                entry.ok_or("an entry is written ADDRESS,CATEGORY,SCORE, with a score up to 127")?;
            let category = number.parse().ok().and_then(|number| categories.get_mut(&number));
            category
                .ok_or_else(|| format!("`{number}` is not in reputation-categories-file"))?
                .1
                .insert(hosts, score);
            Ok(())
        })?;
    }
    Ok(categories.into_values().map(|(name, scores)| (name, Arc::new(scores))).collect())
}
