//! The runtime's modules depend on each other one way, and its adapters use only its public API.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use clove_tests::support::{Fixture, repository};

/// Each may use only those before it.
const LAYERS: &str = "feature_macros clock text error broker_error channel subscription log_limit message \
    outgoing outcome dead_letter retry health codec context telemetry delivery engine adapter \
    publish buses conformance app asyncapi axum cli";

fn code_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| code_under(&entry.unwrap().path()))
            .collect(),
        Err(_) => {
            let text = fs::read_to_string(path).unwrap();
            text.lines()
                .filter(|line| !line.trim().starts_with("//"))
                .collect()
        }
    }
}

fn first_word(text: &str) -> &str {
    text.trim()
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .next()
        .unwrap()
}

/// The first word of each path after `prefix`, as in `crate::a::b` or `crate::{a, b::c}`.
fn names_after<'a>(prefix: &str, code: &'a str) -> Vec<&'a str> {
    let names = code
        .split(prefix)
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(list) => list
                .split('}')
                .next()
                .unwrap()
                .split(',')
                .map(first_word)
                .collect(),
            None => vec![first_word(rest)],
        });
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn modules_depend_one_way() {
    let source = repository().join("clove-runtime/src");
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    let root = code_under(&source.join("lib.rs")).replace("buses::memory::", "buses::");
    let mut layer_of = BTreeMap::new();
    for (index, layer) in layers.iter().enumerate() {
        layer_of.insert(*layer, index);
        for exported in names_after(&format!("pub use {layer}::"), &root) {
            layer_of.insert(exported, index);
        }
    }

    for entry in fs::read_dir(&source).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module == "lib" {
            continue;
        }
        let own = layer_of
            .get(module)
            .unwrap_or_else(|| panic!("add `{module}` to LAYERS"));
        for name in names_after("crate::", &code_under(&path).replace("$crate::", "")) {
            assert!(
                layer_of[name] <= *own,
                "`{module}` uses `crate::{name}`, from a later layer"
            );
        }
    }
}

/// Compiles the adapters' folder in another crate, where `crate::` reaches only what is public.
#[test]
#[ignore = "compiles crates: run tests/run"]
fn the_adapters_use_only_the_public_api() {
    let section = |manifest: &'static str, header: &str| {
        manifest
            .split(header)
            .nth(1)
            .unwrap()
            .split("\n[")
            .next()
            .unwrap()
    };
    let runtime = include_str!("../../clove-runtime/Cargo.toml");
    let shared = section(include_str!("../../Cargo.toml"), "[workspace.dependencies]");
    let text = format!(
        "//- Cargo.toml\n[package]\nname = \"outside\"\nedition = \"2024\"\n\
         [workspace.dependencies]{}\n[features]{}\n[dependencies]\n\
         clove-runtime = {{ workspace = true, features = [\"redis\"] }}{}\n\
         //- build.rs\nfn main() {{}}\n\
         //- src/lib.rs\n#![allow(dead_code)]\npub use clove_runtime::*;\n\
         #[path = \"$CLOVE/clove-runtime/src/buses/mod.rs\"]\npub mod buses;\n",
        shared.replace("path = \"", "path = \"$CLOVE/"),
        section(runtime, "[features]"),
        section(runtime, "[dependencies]"),
    );
    let outside = Fixture::new(env!("CARGO_TARGET_TMPDIR"), "outside", &text);
    let output = outside.cargo("check --quiet --features amqp,nats,redis");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
