//! The runtime's half of the generated `Ctx`: scopes, teardown and what opened them.

mod hooks;
mod scope;

use std::{error, fmt};

pub use hooks::Hooks;
pub(crate) use hooks::Teardown;
pub use scope::{Lifetime, Scope, Scopes, open_scope};

/// What opened a scope: a factory's `trigger` parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// A message is being delivered.
    #[non_exhaustive]
    Delivery {
        /// The bus's name.
        bus: &'static str,
        /// The concrete channel.
        channel: String,
        /// The subscription's name.
        subscription: &'static str,
        /// The consumer's display name.
        consumer: &'static str,
    },
    /// An HTTP request is being served.
    #[non_exhaustive]
    Http {
        /// Such as `POST`.
        method: String,
        /// The path, without the query.
        path: String,
    },
    /// Work of the application's own, such as a job or a socket, under a name that it chooses.
    Other(String),
}

/// Why a scoped value could not be read.
#[derive(Debug)]
#[non_exhaustive]
pub enum ContextError {
    /// No scope of the value's lifetime is open here.
    ScopeUnavailable {
        /// The value's name.
        key: &'static str,
        /// `"session"` or `"request"`.
        lifetime: &'static str,
    },
    /// The value's factory failed.
    Factory {
        /// The value's name.
        key: &'static str,
        /// The factory's error.
        source: Box<dyn error::Error + Send + Sync>,
    },
}

impl fmt::Display for ContextError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ScopeUnavailable { key, lifetime } => write!(
                f,
                "ScopeUnavailable: `{key}` lives in a {lifetime} scope, and none is open here: \
                 read it inside `ctx.open_{lifetime}(..)`, or change its lifetime"
            ),
            Self::Factory { key, source } => write!(f, "the factory of `{key}` failed: {source}"),
        }
    }
}

impl error::Error for ContextError {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::ScopeUnavailable { .. } => None,
            Self::Factory { source, .. } => Some(&**source),
        }
    }
}

/// Implemented by the generated `Ctx`.
#[allow(missing_docs)]
pub trait Context: Clone + Send + Sync + 'static {
    /// A cell for each session and request value.
    type Values: Default + Send + Sync;

    fn scopes(&self) -> &Scopes<Self::Values>;
    fn with_scopes(&self, scopes: Scopes<Self::Values>) -> Self;
    fn make_eager(
        &self,
        lifetime: Lifetime,
    ) -> impl Future<Output = Result<(), ContextError>> + Send;
}

/// Implemented by a factory's attribute, so that generated code can name the type that it returns.
#[diagnostic::on_unimplemented(
    message = "a factory that the build script found was not compiled",
    note = "write Clove's attributes directly on the function, and import them from `clove_runtime::prelude`"
)]
pub trait Provides {
    /// What the factory returns.
    type Output;
}

/// Implemented by generated code, so that a factory's attribute can name what it is given.
#[diagnostic::on_unimplemented(
    message = "the build script did not find this factory",
    note = "write it as a plain function in its folder: the build script does not expand macros"
)]
pub trait Needs {
    /// A tuple with a reference for each parameter.
    type Arguments<'a>;
}

/// The number under which a factory and the generated code find each other: a hash (FNV-1a) of its
/// path without the crate's name, and without the `r#` of raw identifiers.
pub const fn slot_key(path: &str) -> u64 {
    let (mut rest, mut hash, mut in_crate_name) =
        (path.as_bytes(), 0xcbf2_9ce4_8422_2325_u64, true);
    loop {
        rest = match rest {
            [] => return hash,
            [b'r', b'#', tail @ ..] => tail,
            [byte, tail @ ..] => {
                in_crate_name &= *byte != b':';
                if !in_crate_name {
                    hash = (hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3);
                }
                tail
            }
        };
    }
}
