//! The report of a failed boot.

use std::{error, fmt};

use crate::text;

/// A line in a file, relative to the application's crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    /// Such as `src/bus/events.rs`, with `/` on every system.
    pub file: &'static str,
    /// The line of the attribute, from 1.
    pub line: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// One reason why an application cannot start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// The cause and the fix.
    pub message: String,
    /// The files involved.
    pub files: Vec<Location>,
}

impl Problem {
    pub(crate) fn new(message: impl AsRef<str>, files: impl Into<Vec<Location>>) -> Self {
        Self {
            message: text::bounded(message.as_ref()),
            files: files.into(),
        }
    }
}

/// Every problem that a boot found. It prints as a report, with `Display` and `Debug` alike.
pub struct BootError {
    heading: &'static str,
    problems: Vec<Problem>,
}

impl BootError {
    pub(crate) fn new(problems: Vec<Problem>) -> Self {
        Self {
            heading: "Clove cannot start",
            problems,
        }
    }

    pub(crate) fn after_start(failure: String) -> Self {
        Self {
            heading: "Clove has stopped",
            problems: vec![Problem::new(failure, [])],
        }
    }

    /// The problems. There is at least one.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

impl fmt::Display for BootError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.problems.len() == 1 { "" } else { "s" };
        write!(
            f,
            "{}: {} problem{plural}",
            self.heading,
            self.problems.len()
        )?;
        for (index, problem) in self.problems.iter().enumerate() {
            write!(f, "\n\n{}. {}", index + 1, problem.message)?;
            for file in &problem.files {
                write!(f, "\n   --> {file}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for BootError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl error::Error for BootError {}
