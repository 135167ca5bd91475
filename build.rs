//! Compiles the BPF programs, and generates the Rust side of the types that they share.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use bindgen::callbacks::{IntKind, ItemInfo, ParseCallbacks};

const SHARED_TYPES: &str = "bpf/maps.h";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bpf");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let multiarch = format!("-I/usr/include/{}-linux-gnu", env::var("CARGO_CFG_TARGET_ARCH")?);

    for entry in fs::read_dir("bpf")? {
        let source = entry?.path();
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        if let Some(stem) = name.strip_suffix(".bpf.c") {
            libbpf_cargo::SkeletonBuilder::new()
                .source(&source)
                .obj(out.join(format!("{stem}.bpf.o")))
                .clang_args(["-mcpu=v3", "-Wall", &multiarch])
                .build()?;
        }
    }

    bindgen::builder()
        .header(SHARED_TYPES)
        .clang_arg(&multiarch)
        .allowlist_file(SHARED_TYPES)
        .allowlist_recursively(false)
        .blocklist_type("shared_u.*")
        .derive_debug(false)
        .derive_copy(false)
        .generate_comments(false)
        .parse_callbacks(Box::new(RustNames))
        .generate()?
        .write_to_file(out.join("layout.rs"))?;
    Ok(())
}

#[derive(Debug)]
struct RustNames;

impl ParseCallbacks for RustNames {
    fn item_name(&self, item: ItemInfo) -> Option<String> {
        if let Some(integer) = item.name.strip_prefix("__") {
            return Some(integer.to_uppercase());
        }
        let capitalise = |word: &str| word[..1].to_uppercase() + &word[1..];
        item.name.starts_with(char::is_lowercase).then(|| item.name.split('_').map(capitalise).collect())
    }

    /// Gives each constant the type of the field that it goes in.
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let bytes =
            ["ENTRY_", "PLACE_", "HANDBACK_", "TCP_PEER_", "TCP_STATE_", "FLOW_PATH_", "EXIT_", "COPY_"];
        Some(if starts(&bytes) {
            IntKind::U8
        } else if starts(&["FLOW_", "TAG_"]) {
            IntKind::U16
        } else if starts(&["MAX_", "BUCKET_", "HASH_", "DETAINED_", "EGRESS_", "MERGED_", "ACTION_"]) {
            IntKind::Custom { name: "usize", is_signed: false }
        } else {
            IntKind::U32
        })
    }
}
