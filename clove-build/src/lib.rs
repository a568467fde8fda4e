//! The build script half of Clove. It reads the crate's modules and generates the typed `Ctx` that
//! `clove_runtime::app!()` includes.
//!
//! ```no_run
//! // in the `main` of build.rs
//! clove_build::generate();
//! ```

mod emit;
mod graph;
mod model;
mod scan;
mod undeclared;

use std::path::{Path, PathBuf};
use std::{env, fs};

use model::Problem;

/// Scans `src/bus/`, `src/consumers/`, `src/services/` and `src/di/`, and generates the context.
///
/// Anything wrong with them fails the build, with every problem and its files.
///
/// # Panics
///
/// If it is not called from a build script.
pub fn generate() {
    let variable = |name| {
        PathBuf::from(env::var_os(name).expect("`clove_build::generate()` belongs in build.rs"))
    };
    // Not each folder: cargo rebuilds for ever when a watched path is missing.
    println!("cargo::rerun-if-changed=src");
    if let Err(problems) = write_context(&variable("CARGO_MANIFEST_DIR"), &variable("OUT_DIR")) {
        for line in problems.iter().flat_map(Problem::lines) {
            println!("cargo::error={line}");
        }
    }
}

fn write_context(root: &Path, out_dir: &Path) -> Result<(), Vec<Problem>> {
    let code = match scan::scan(root) {
        // rustc explains a syntax error far better, so the build goes on to it.
        Err(syntax_error) => {
            println!("cargo::rustc-env=CLOVE_SYNTAX_ERROR=1");
            emit::placeholder(&syntax_error)
        }
        Ok(mut found) => {
            let mut problems = std::mem::take(&mut found.problems);
            problems.extend(undeclared::files(root, &found));
            let order = graph::order(&found.factories).map_err(|more| problems.extend(more));
            let order = order.ok().filter(|_| problems.is_empty()).ok_or(problems)?;
            println!(
                "cargo::rustc-env=CLOVE_BUSES={}",
                found.bus_names().join(",")
            );
            emit::context(&found, &order)
        }
    };
    let path = out_dir.join("clove.rs");
    println!("cargo::rustc-env=CLOVE_GENERATED={}", path.display());
    if fs::read_to_string(&path).is_ok_and(|old| old == code) {
        return Ok(());
    }
    fs::write(&path, code).map_err(|error| {
        vec![Problem::new(
            format!("cannot write {}: {error}", path.display()),
            [],
        )]
    })
}
