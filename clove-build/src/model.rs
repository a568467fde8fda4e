//! What a scan finds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use proc_macro2::TokenStream;

/// Each attribute, and the folder that it belongs in.
pub(crate) const FOLDERS: [(&str, &str); 4] = [
    ("bus", "bus"),
    ("consumer", "consumers"),
    ("service", "services"),
    ("di", "di"),
];

#[derive(Default)]
pub(crate) struct Found {
    pub(crate) factories: Vec<Factory>,
    /// Each module's file, by its path from the crate root, such as `consumers::billing`.
    pub(crate) modules: BTreeMap<String, String>,
    /// Every file that was read.
    pub(crate) files: BTreeSet<PathBuf>,
    pub(crate) problems: Vec<Problem>,
}

impl Found {
    pub(crate) fn bus_names(&self) -> Vec<&str> {
        let buses = self
            .factories
            .iter()
            .filter(|factory| factory.kind == Kind::Bus);
        buses
            .map(|bus| bus.name.as_str())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }
}

/// A function with `#[bus]`, `#[service]` or `#[di]`.
pub(crate) struct Factory {
    pub(crate) kind: Kind,
    /// Its name in `ctx`, without `r#`.
    pub(crate) name: String,
    /// The function's path from the crate root.
    pub(crate) path: String,
    pub(crate) parameters: Vec<String>,
    pub(crate) eager: bool,
    /// The `#[cfg]` attributes on it and on the modules around it.
    pub(crate) cfg: TokenStream,
    pub(crate) site: Site,
}

/// Ordered from the longest-lived to the shortest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Bus,
    Singleton,
    Session,
    Request,
}

impl Kind {
    pub(crate) fn is_scoped(self) -> bool {
        self >= Self::Session
    }

    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Bus => "bus",
            Self::Singleton => "singleton",
            Self::Session => "session value",
            Self::Request => "request value",
        }
    }
}

/// A place in the crate. Line 0 is the file as a whole.
#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub(crate) file: String,
    pub(crate) line: usize,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.file),
            line => write!(f, "{}:{line}", self.file),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Problem {
    pub(crate) message: String,
    pub(crate) sites: Vec<Site>,
}

impl Problem {
    pub(crate) fn new(message: impl Into<String>, sites: impl IntoIterator<Item = Site>) -> Self {
        Self {
            message: message.into(),
            sites: sites.into_iter().collect(),
        }
    }

    pub(crate) fn lines(&self) -> impl Iterator<Item = String> {
        let sites = self.sites.iter().map(|site| format!("  --> {site}"));
        self.message.lines().map(str::to_owned).chain(sites)
    }
}
