//! How a run of the suite ended.

use std::{error, fmt};

/// The result of a run in which no check failed. It prints as a report.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The names of the checks that ran.
    pub passed: Vec<&'static str>,
    /// The checks that did not.
    pub skipped: Vec<Skipped>,
}

/// A check that needs something which the adapter does not declare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The check's name.
    pub check: &'static str,
    /// What is missing.
    pub reason: &'static str,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} check(s) passed, {} skipped",
            self.passed.len(),
            self.skipped.len()
        )?;
        for Skipped { check, reason } in &self.skipped {
            write!(f, "\n  skipped {check}: {reason}")?;
        }
        Ok(())
    }
}

/// The checks that an adapter failed. It prints as a report.
pub struct Failures(pub(super) Vec<(&'static str, String)>);

impl Failures {
    /// Their names.
    pub fn checks(&self) -> Vec<&'static str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the adapter failed {} check(s):", self.0.len())?;
        self.0
            .iter()
            .try_for_each(|(name, cause)| write!(f, "\n  {name}: {cause}"))
    }
}

impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl error::Error for Failures {}
