//! Finds files that no `mod` line reaches. rustc would skip them, and their consumers would never run.

use std::path::Path;

use walkdir::WalkDir;

use crate::model::{FOLDERS, Found, Problem, Site};
use crate::scan::relative;

pub(crate) fn files(root: &Path, found: &Found) -> Vec<Problem> {
    if found.modules.is_empty() {
        return Vec::new();
    }
    let walk = |(_, folder): &(&str, &str)| {
        let entries = WalkDir::new(root.join("src").join(folder))
            .follow_links(true)
            .sort_by_file_name();
        // Editors keep their locks and backups in hidden files.
        entries
            .into_iter()
            .filter_entry(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
            .flatten()
    };
    FOLDERS
        .iter()
        .flat_map(walk)
        .filter(|entry| {
            entry.file_type().is_file() && entry.path().extension().is_some_and(|it| it == "rs")
        })
        .filter(|entry| {
            entry
                .path()
                .canonicalize()
                .is_ok_and(|path| !found.files.contains(&path))
        })
        .map(|entry| problem(relative(root, entry.path()), found))
        .collect()
}

fn problem(file: String, found: &Found) -> Problem {
    let module = file
        .trim_start_matches("src/")
        .trim_end_matches(".rs")
        .trim_end_matches("/mod");
    let path: Vec<_> = module.split('/').collect();
    let declared = (0..path.len())
        .rev()
        .find_map(|depth| Some((depth, found.modules.get(&path[..depth].join("::"))?)));
    let (depth, parent_file) =
        declared.map_or((0, "src/lib.rs"), |(depth, file)| (depth, file.as_str()));
    let names: Option<Vec<_>> = path[depth..]
        .iter()
        .map(|name| as_identifier(name))
        .collect();
    let fix = match names.as_deref() {
        Some([outer @ .., last]) => {
            let line = outer.iter().rfold(format!("mod {last};"), |inner, name| {
                format!("mod {name} {{ {inner} }}")
            });
            let is_inline = depth > 0
                && found
                    .modules
                    .get(&path[..depth - 1].join("::"))
                    .is_some_and(|it| it == parent_file);
            match is_inline {
                true => format!(
                    "add `{line}` inside `mod {} {{ .. }}` in {parent_file}",
                    path[depth - 1]
                ),
                false => format!("add `{line}` to {parent_file}"),
            }
        }
        _ => "rename it with only letters, digits and `_`, then declare it with `mod`".to_owned(),
    };
    Problem::new(
        format!("{file} is not declared, so it would never be compiled: {fix}"),
        [Site { file, line: 0 }],
    )
}

fn as_identifier(name: &str) -> Option<String> {
    [name.to_owned(), format!("r#{name}")]
        .into_iter()
        .find(|it| syn::parse_str::<syn::Ident>(it).is_ok())
}
