//! Which of an application's consumers this process runs.

use super::Problem;
use super::plan::Planned;

#[derive(Default)]
pub(super) struct Selection {
    /// Empty means all.
    pub(super) only: Vec<String>,
    pub(super) except: Vec<String>,
}

/// Whether `selector` is the consumer's display name, or a folder that it is in.
pub(crate) fn selects(selector: &str, consumer: &str) -> bool {
    let rest = consumer.strip_prefix(selector.trim_end_matches('/'));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Selection {
    /// Removes the consumers that are not selected.
    pub(super) fn apply<C>(&self, consumers: &mut Vec<Planned<C>>) -> Vec<Problem> {
        let names: Vec<_> = consumers.iter().map(|consumer| consumer.name).collect();
        let any =
            |selectors: &[String], name| selectors.iter().any(|selector| selects(selector, name));
        consumers.retain(|it| {
            (self.only.is_empty() || any(&self.only, it.name)) && !any(&self.except, it.name)
        });

        let unknown = self
            .only
            .iter()
            .chain(&self.except)
            .filter(|it| !names.iter().any(|name| selects(it, name)));
        let describe = |selector| {
            format!(
                "No consumer or folder is called `{selector}`. Choose from: {}",
                names.join(", ")
            )
        };
        let mut problems: Vec<_> = unknown
            .map(|selector| Problem::new(describe(selector), []))
            .collect();
        if problems.is_empty() && consumers.is_empty() && !self.only.is_empty() {
            problems.push(Problem::new(
                "`except` removes every consumer that `only` names: change one of them.",
                [],
            ));
        }
        problems
    }
}
