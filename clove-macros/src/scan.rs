//! What `clove_build::generate()` tells the macros.

use std::env;

/// Whether the build script could not parse the crate, and so generated nothing to register with.
pub(crate) fn has_syntax_error() -> bool {
    env::var_os("CLOVE_SYNTAX_ERROR").is_some()
}

/// The names of the buses. `None` when there is nothing to register with, which `app!()` reports.
pub(crate) fn buses() -> Option<Vec<String>> {
    let names = env::var("CLOVE_BUSES")
        .ok()
        .filter(|_| !has_syntax_error())?;
    Some(names.split_terminator(',').map(str::to_owned).collect())
}

/// A sentence that suggests the nearest of `known`, or lists them.
pub(crate) fn suggest(unknown: &str, known: &[impl AsRef<str>]) -> String {
    let known = known.iter().map(AsRef::as_ref);
    let nearest = known
        .clone()
        .map(|name| (strsim::damerau_levenshtein(unknown, name), name))
        .min();
    match nearest {
        Some((distance, name)) if distance <= 1 + unknown.len() / 4 => {
            format!("did you mean `{name}`?")
        }
        _ => format!(
            "expected one of `{}`",
            known.collect::<Vec<_>>().join("`, `")
        ),
    }
}
