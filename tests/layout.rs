//! The order of the folders, as the table in docs/architecture.md gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Each folder with the number of its row.
fn rows() -> BTreeMap<&'static str, usize> {
    let rows = include_str!("../docs/architecture.md").lines().filter(|line| line.starts_with("| `src/"));
    let folders = |row: &'static str| row.split('`').filter_map(|cell| cell.strip_prefix("src/"));
    rows.enumerate().flat_map(|(number, row)| folders(row).map(move |folder| (folder, number))).collect()
}

/// What a line names at the crate's root, in a module so far below that. A group in braces gives an empty name.
fn named_at_root(line: &str, depth: usize) -> Vec<&str> {
    // An indented `super` may belong to an inline module.
    let climb = (!line.starts_with(' ')).then(|| "super::".repeat(depth));
    let code = line.split("//").next().unwrap_or_default();
    let paths = code.split("crate::").skip(1).chain(climb.and_then(|climb| Some(code.split_once(&climb)?.1)));
    paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next()).collect()
}

#[test]
fn the_table_lists_every_folder() {
    let entries =
        fs::read_dir(SOURCE).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let folders: BTreeSet<_> = entries.filter(|name| name != "lib.rs" && name != "main.rs").collect();
    assert_eq!(folders, rows().into_keys().map(String::from).collect());
}

#[test]
fn imports_point_down_the_table() {
    let (rows, mut downward, mut others) = (rows(), 0, Vec::new());
    for (folder, row) in &rows {
        for file in glob::glob(&format!("{}/{folder}/**/*.rs", glob::Pattern::escape(SOURCE))).unwrap() {
            let file = file.unwrap();
            let path = file.strip_prefix(SOURCE).unwrap();
            let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
            for (line, number) in fs::read_to_string(&file).unwrap().lines().zip(1..) {
                for name in named_at_root(line, depth).into_iter().filter(|name| name != folder) {
                    match rows.get(name) {
                        Some(lower) if lower > row => downward += 1,
                        _ => others.push(format!("src/{}:{number}: {}", path.display(), line.trim())),
                    }
                }
            }
        }
    }
    assert!(downward > 0 && others.is_empty(), "these name no single folder of a lower row: {others:#?}");
}
