//! A consumer's `validate` option.

use super::invalid;
use crate::{Error, Result};

/// A function that `validate = ..` can name. `Form` tells the two signatures apart.
#[diagnostic::on_unimplemented(
    message = "this function cannot validate the payload",
    note = "write `fn(&T) -> Result<(), E>` to check it, or `fn(T) -> Result<T, E>` to normalise it"
)]
pub trait Check<In, Out, Form> {
    /// Fails with the rejection that the message gets.
    fn check(self, payload: In) -> Result<Out>;
}

/// The form of a [`Check`] that borrows the payload.
pub struct Inspects;

/// The form of a [`Check`] that returns what the handler gets.
pub struct Normalises;

impl<F, T, E> Check<T, T, Inspects> for F
where
    F: FnOnce(&T) -> Result<(), E>,
    E: Into<Error>,
{
    fn check(self, payload: T) -> Result<T> {
        self(&payload)
            .map(|()| payload)
            .map_err(|error| invalid(error.into()))
    }
}

impl<F, In, Out, E> Check<In, Out, Normalises> for F
where
    F: FnOnce(In) -> Result<Out, E>,
    In: serde::de::DeserializeOwned,
    E: Into<Error>,
{
    fn check(self, payload: In) -> Result<Out> {
        self(payload).map_err(|error| invalid(error.into()))
    }
}

#[cfg(feature = "validate")]
pub use schema::Schema;

#[cfg(feature = "validate")]
mod schema {
    use std::collections::HashSet;

    use jsonschema::error::ValidationErrorKind;
    use jsonschema::paths::LocationSegment;
    use jsonschema::{ValidationError, Validator};
    use serde_json::Value;

    use crate::codec::{Format, invalid};
    use crate::{Error, Result};

    /// The most broken constraints that one reason lists.
    const MAX_ISSUES: usize = 10;

    /// A payload type's compiled JSON Schema.
    pub struct Schema(Result<Validator, String>);

    impl Schema {
        /// Compiles the schema of `T`.
        pub fn of<T: schemars::JsonSchema>() -> Self {
            let schema = schemars::schema_for!(T).to_value();
            let validator = jsonschema::options()
                .should_validate_formats(true)
                .build(&schema);
            Self(
                validator
                    .map_err(|error| format!("the payload's JSON Schema is not valid: {error}")),
            )
        }

        /// Why the schema cannot be used, which fails the boot.
        pub fn flaw(&self) -> Option<String> {
            self.0.as_ref().err().cloned()
        }

        /// Fails with the rejection that the message gets.
        pub fn enforce(&self, format: &Format, body: &[u8]) -> Result<()> {
            let validator = self.0.as_ref().map_err(|flaw| Error::from(flaw.as_str()))?;
            let payload: Value = format.decode(body)?;
            if validator.is_valid(&payload) {
                return Ok(());
            }
            // `payload` has rounded the integers over 64 bits, so different ones can look the same.
            let exact = format.view(body);
            let is_real = |issue: &ValidationError| {
                let items = exact
                    .pointer(issue.instance_path().as_str())
                    .and_then(Value::as_array);
                !matches!(issue.kind(), ValidationErrorKind::UniqueItems)
                    || items.is_none_or(|items| HashSet::<_>::from_iter(items).len() < items.len())
            };
            let issues = validator.iter_errors(&payload).filter(is_real);
            let issues = issues.take(MAX_ISSUES).map(|issue| {
                let path = issue.instance_path().iter().map(|segment| match segment {
                    LocationSegment::Property(name) => format!(".{name}"),
                    LocationSegment::Index(index) => format!("[{index}]"),
                });
                match path.collect::<String>().trim_start_matches('.') {
                    "" => issue.masked().to_string(),
                    path => format!("{path}: {}", issue.masked()),
                }
            });
            let issues: Vec<_> = issues.collect();
            if issues.is_empty() {
                Ok(())
            } else {
                Err(invalid(issues.join("; ")))
            }
        }
    }
}
