//! The code in the manual compiles, its tests pass, and its links lead somewhere.
//!
//! Each Rust block begins with the path of its file. Getting started is a whole crate, and each other page's
//! files are laid over it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use clove_tests::support::{Fixture, repository};

const MORE_DEPENDENCIES: &str = "[dependencies]\naxum = { version = \"0.8\", default-features = false }\nschemars = \"1\"\nserde_json = \"1\"";
const MORE_FEATURES: &str =
    r#""amqp", "asyncapi", "axum", "cli", "conformance", "nats", "validate""#;

fn pages() -> Vec<(PathBuf, String)> {
    let manual = fs::read_dir(repository().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    manual
        .chain([repository().join("README.md")])
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

pub fn files(page: &str) -> BTreeMap<String, String> {
    let blocks = page
        .split("```")
        .skip(1)
        .step_by(2)
        .filter(|block| block.starts_with("rust") || block.starts_with("toml"));
    let file = |block: &str| {
        let (first, code) = block.split_once('\n').unwrap().1.split_once('\n').unwrap();
        let path = first
            .strip_prefix("// ")
            .or(first.strip_prefix("# "))
            .unwrap_or_else(|| panic!("no path in {block}"));
        (path.to_owned(), code.to_owned())
    };
    blocks.map(file).collect()
}

/// As the text of a fixture, which depends on this repository.
pub fn bundle(files: &BTreeMap<String, String>) -> String {
    let text: String = files
        .iter()
        .map(|(path, code)| format!("//- {path}\n{code}"))
        .collect();
    text.replace("../clove/", "$CLOVE/")
        .replace("[build-dependencies]", "[workspace]\n[build-dependencies]")
}

/// The `mod` lines for every file, in place of those that getting started has.
fn declare_modules(files: &mut BTreeMap<String, String>) {
    let mut folders = BTreeMap::<_, String>::new();
    for path in files
        .keys()
        .filter_map(|path| path.strip_prefix("src/")?.strip_suffix(".rs"))
    {
        let (folder, name) = path.split_once('/').unwrap_or(("", path));
        if !["lib", "main"].contains(&path) {
            *folders.entry(folder).or_default() += &format!("pub mod {name};");
        }
    }
    let lines = |(folder, lines): (&str, String)| {
        if folder.is_empty() {
            lines
        } else {
            format!("pub mod {folder} {{ {lines} }}")
        }
    };
    let (modules, root) = (
        folders.into_iter().map(lines).collect::<String>(),
        &files["src/lib.rs"],
    );
    let root = format!(
        "clove_runtime::app!();{modules}{}",
        &root[root.find("#[derive").unwrap()..]
    );
    files.insert("src/lib.rs".to_owned(), root);
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn every_example_compiles_without_warnings_and_passes_its_tests() {
    let mut base = files(include_str!("../../docs/getting-started.md"));
    base.retain(|path, _| !path.starts_with("tests/"));
    let manifest = base["Cargo.toml"]
        .replace("[dependencies]", MORE_DEPENDENCIES)
        .replace(r#""cli""#, MORE_FEATURES);
    for (path, page) in pages()
        .into_iter()
        .filter(|(_, page)| page.contains("```rust"))
    {
        let mut all = base.clone();
        all.extend(files(&page));
        all.insert("Cargo.toml".to_owned(), manifest.clone());
        declare_modules(&mut all);
        let output = Fixture::new(env!("CARGO_TARGET_TMPDIR"), "docs", &bundle(&all))
            .cargo("test --quiet --tests");
        let said =
            String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && !said.contains("warning"),
            "{}:\n{said}",
            path.display()
        );
    }
}

#[test]
fn every_link_leads_somewhere() {
    for (path, page) in pages() {
        for link in page
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|link| !link.starts_with("https:"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = path.with_file_name(file);
            let has_heading = || {
                let is_it = |line: &str| {
                    line.starts_with('#')
                        && line
                            .trim_start_matches(['#', ' '])
                            .to_lowercase()
                            .replace(',', "")
                            .replace(' ', "-")
                            == anchor
                };
                fs::read_to_string(&target).unwrap().lines().any(is_it)
            };
            assert!(
                target.exists() && (anchor.is_empty() || has_heading()),
                "{}: {link}",
                path.display()
            );
        }
    }
}
