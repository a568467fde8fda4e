//! Walks the module tree as rustc does, and collects the annotated functions.

use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{Attribute, Expr, FnArg, Item, ItemFn, ItemMod, Lit, LitStr, Pat, Visibility};

use crate::model::{FOLDERS, Factory, Found, Kind, Problem, Site};

/// Fails with the first syntax error.
pub(crate) fn scan(root: &Path) -> Result<Found, String> {
    let mut roots = Vec::new();
    for path in ["lib.rs", "main.rs"].map(|name| root.join("src").join(name)) {
        if let Ok(text) = fs::read_to_string(&path) {
            roots.push((parse(root, &path, &text)?, path));
        }
    }
    let with_app = roots
        .iter()
        .find_map(|(file, path)| Some((file, path, runtime_name(&file.items)?)));
    let Some((file, path, runtime)) = with_app else {
        let message = "this crate does not define its application: add `clove_runtime::app!();` to src/lib.rs or src/main.rs";
        return Ok(Found {
            problems: vec![Problem::new(message, [])],
            ..Found::default()
        });
    };
    let has_macro_use = file
        .items
        .iter()
        .any(|item| matches!(item, Item::ExternCrate(_)));
    let mut scanner = Scanner {
        root,
        runtime,
        has_macro_use,
        found: Found::default(),
        open_files: Vec::new(),
    };
    let module = Module {
        path: Vec::new(),
        file: path.clone(),
        directory: root.join("src"),
        inline: false,
        cfg: TokenStream::new(),
    };
    scanner.items(&module, &file.items)?;
    Ok(scanner.found)
}

/// The first segment of the path in `clove_runtime::app!()`, as the dependency may be renamed.
fn runtime_name(items: &[Item]) -> Option<String> {
    items.iter().find_map(|item| {
        let Item::Macro(call) = item else { return None };
        let segments = &call.mac.path.segments;
        (segments.last()?.ident == "app").then(|| segments[0].ident.to_string())
    })
}

fn parse(root: &Path, path: &Path, text: &str) -> Result<syn::File, String> {
    syn::parse_file(text).map_err(|error| {
        format!(
            "{}:{}: {error}",
            relative(root, path),
            error.span().start().line
        )
    })
}

/// The path from the crate's root, with `/` on every system.
pub(crate) fn relative(root: &Path, path: &Path) -> String {
    path.strip_prefix(root)
        .unwrap_or(path)
        .to_string_lossy()
        .replace('\\', "/")
}

struct Module {
    /// From the crate root, without `r#`.
    path: Vec<String>,
    file: PathBuf,
    /// Where the files of its child modules are.
    directory: PathBuf,
    inline: bool,
    cfg: TokenStream,
}

struct Scanner<'a> {
    root: &'a Path,
    runtime: String,
    /// `#[macro_use] extern crate` imports attributes everywhere.
    has_macro_use: bool,
    found: Found,
    /// `#[path]` can make a cycle, which is rustc's to report.
    open_files: Vec<PathBuf>,
}

impl Scanner<'_> {
    fn items(&mut self, module: &Module, items: &[Item]) -> Result<(), String> {
        self.found
            .modules
            .insert(module.path.join("::"), relative(self.root, &module.file));
        for item in items {
            match item {
                Item::Mod(child) => self.child(module, child)?,
                Item::Fn(function) => self.function(module, function, items),
                _ => {}
            }
        }
        Ok(())
    }

    fn child(&mut self, parent: &Module, item: &ItemMod) -> Result<(), String> {
        let name = item.ident.unraw().to_string();
        let explicit = path_attribute(&item.attrs).map(|path| match parent.inline {
            true => parent.directory.join(path),
            false => parent.file.with_file_name(path),
        });
        let mut module = Module {
            directory: explicit
                .clone()
                .unwrap_or_else(|| parent.directory.join(&name)),
            path: [&parent.path[..], std::slice::from_ref(&name)].concat(),
            file: parent.file.clone(),
            inline: item.content.is_some(),
            cfg: with_cfg(&parent.cfg, &item.attrs),
        };
        if let Some((_, items)) = &item.content {
            return self.items(&module, items);
        }
        let beside = parent.directory.join(format!("{name}.rs"));
        module.file = match explicit {
            Some(file) => {
                module.directory.pop();
                file
            }
            None if beside.is_file() => beside,
            None => module.directory.join("mod.rs"),
        };
        // A missing file is rustc's to report too, unless `#[cfg]` removes its module.
        let (Ok(text), Ok(canonical)) =
            (fs::read_to_string(&module.file), module.file.canonicalize())
        else {
            return Ok(());
        };
        if self.open_files.contains(&canonical) {
            return Ok(());
        }
        let file = parse(self.root, &module.file, &text)?;
        module.cfg = with_cfg(&module.cfg, &file.attrs);
        self.found.files.insert(canonical.clone());
        self.open_files.push(canonical);
        self.items(&module, &file.items)?;
        self.open_files.pop();
        Ok(())
    }

    fn function(&mut self, module: &Module, function: &ItemFn, siblings: &[Item]) {
        let annotated = function
            .attrs
            .iter()
            .find_map(|attribute| Some((attribute, self.folder_of(attribute)?)));
        let Some((attribute, (attribute_name, folder))) = annotated else {
            return;
        };
        let site = Site {
            file: relative(self.root, &module.file),
            line: attribute.pound_token.span.start().line,
        };
        let function_name = function.sig.ident.unraw().to_string();
        let Some((_, inside)) = module
            .path
            .split_first()
            .filter(|(first, _)| *first == folder)
        else {
            let message = format!(
                "`#[{attribute_name}] fn {function_name}` is outside its folder: move it to a file in src/{folder}/"
            );
            return self.found.problems.push(Problem::new(message, [site]));
        };
        if attribute.path().segments.len() == 1
            && !self.has_macro_use
            && !may_import(siblings, attribute_name)
        {
            let message = format!(
                "`#[{attribute_name}]` is not imported here: add `use {}::prelude::*;`",
                self.runtime
            );
            self.found
                .problems
                .push(Problem::new(message, [site.clone()]));
        }
        let (kind, eager) = match attribute_name {
            "bus" => (Kind::Bus, false),
            "service" => (Kind::Singleton, false),
            "di" => di_options(attribute),
            _ => return,
        };
        if kind != Kind::Bus
            && let Some(private) = private_output(function, siblings)
        {
            let message = format!(
                "`{private}` is part of `ctx`, so it must be public: declare it with `pub`"
            );
            self.found
                .problems
                .push(Problem::new(message, [site.clone()]));
        }
        self.found.factories.push(Factory {
            kind,
            name: if inside.is_empty() {
                function_name.clone()
            } else {
                inside.join("_")
            },
            path: format!("{}::{function_name}", module.path.join("::")),
            parameters: function
                .sig
                .inputs
                .iter()
                .filter_map(parameter_name)
                .collect(),
            eager,
            cfg: with_cfg(&module.cfg, &function.attrs),
            site,
        });
    }

    fn folder_of(&self, attribute: &Attribute) -> Option<(&'static str, &'static str)> {
        let segments = &attribute.path().segments;
        let first = segments.first()?.ident.to_string();
        let is_ours = segments.len() == 1
            || first == self.runtime
            || first.starts_with("clove")
            || first == "prelude";
        let last = &segments.last()?.ident;
        FOLDERS
            .into_iter()
            .find(|(name, _)| is_ours && last == name)
    }
}

/// Whether one of the items could bring `name` into scope.
fn may_import(items: &[Item], name: &str) -> bool {
    items.iter().any(|item| match item {
        Item::Use(import) => ["*", name]
            .iter()
            .any(|it| import.tree.to_token_stream().to_string().contains(it)),
        Item::Macro(_) => true,
        _ => false,
    })
}

/// The macro reports bad options, at their tokens.
fn di_options(attribute: &Attribute) -> (Kind, bool) {
    let (mut kind, mut eager) = (Kind::Request, false);
    let _ = attribute.parse_nested_meta(|option| {
        eager |= option.path.is_ident("eager");
        if option.path.is_ident("lifetime") {
            kind = match option.value()?.parse::<LitStr>()?.value().as_str() {
                "singleton" => Kind::Singleton,
                "session" => Kind::Session,
                _ => Kind::Request,
            };
        }
        Ok(())
    });
    (kind, eager)
}

/// A leading underscore only says that the parameter is unused.
fn parameter_name(input: &FnArg) -> Option<String> {
    let FnArg::Typed(typed) = input else {
        return None;
    };
    let Pat::Ident(pattern) = &*typed.pat else {
        return None;
    };
    Some(
        pattern
            .ident
            .unraw()
            .to_string()
            .trim_start_matches('_')
            .to_owned(),
    )
}

/// A type in what the function returns that is declared beside it without `pub`.
fn private_output(function: &ItemFn, siblings: &[Item]) -> Option<String> {
    let returned = function.sig.output.to_token_stream().to_string();
    // Whatever follows a comma may be the error type, which can stay private.
    let value = returned.split(',').next().unwrap_or_default();
    let names: Vec<_> = value
        .split(|c: char| c.is_whitespace() || "()[];".contains(c))
        .collect();
    siblings.iter().find_map(|item| {
        let (visibility, name) = match item {
            Item::Struct(item) => (&item.vis, item.ident.to_string()),
            Item::Enum(item) => (&item.vis, item.ident.to_string()),
            _ => return None,
        };
        let is_named = names
            .windows(2)
            .any(|pair| pair[0] != "::" && pair[1] == name);
        (is_named && !matches!(visibility, Visibility::Public(_))).then_some(name)
    })
}

fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes
        .iter()
        .find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(syn::ExprLit {
            lit: Lit::Str(path),
            ..
        }) => Some(path.value()),
        _ => None,
    }
}

fn with_cfg(outer: &TokenStream, attributes: &[Attribute]) -> TokenStream {
    let own = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"))
        .map(|attribute| &attribute.meta);
    quote::quote!(#outer #(#[#own])*)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_use_forward_slashes() {
        let root = Path::new("app");
        assert_eq!(
            relative(root, &root.join(r"src\bus\rabbit\orders.rs")),
            "src/bus/rabbit/orders.rs"
        );
    }
}
