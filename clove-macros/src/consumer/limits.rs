//! The `breaker` and `rate` options.

use std::time::Duration;

use proc_macro2::Span;
use syn::meta::ParseNestedMeta;
use syn::{Error, LitStr, Result, Token};

use super::values::{count, duration, is_bare, name_of, nested, set, unknown};

pub(super) struct Breaker {
    pub(super) failures: u32,
    pub(super) max: Duration,
}

pub(super) struct Rate {
    pub(super) starts: u32,
    pub(super) period: Duration,
    pub(super) per_replica: bool,
    pub(super) span: Span,
}

pub(super) fn parse_breaker(breaker: &ParseNestedMeta) -> Result<Breaker> {
    let mut failures = None;
    let mut max = None;
    if !is_bare(breaker) {
        let example = "breaker(failures = 5, max = \"30s\")";
        nested(breaker, example, |option| match name_of(&option).as_str() {
            "failures" => set(&option, &mut failures, count(&option, u32::MAX)?),
            "max" => set(&option, &mut max, duration(&option)?.0),
            _ => Err(unknown(&option, &["failures", "max"])),
        })?;
    }
    Ok(Breaker {
        failures: failures.unwrap_or(5),
        max: max.unwrap_or(Duration::from_secs(30)),
    })
}

pub(super) fn parse_rate(rate: &ParseNestedMeta) -> Result<Rate> {
    const FORMS: &str =
        "rate = \"10/s\"` for all replicas together, or `rate(per_replica = \"10/s\")";
    if rate.input.peek(Token![=]) {
        return parse_starts(rate, false);
    }
    let mut parsed = None;
    nested(rate, FORMS, |option| match name_of(&option).as_str() {
        "per_replica" => set(&option, &mut parsed, parse_starts(&option, true)?),
        _ => Err(unknown(&option, &["per_replica"])),
    })?;
    parsed.ok_or_else(|| Error::new_spanned(&rate.path, format!("write `{FORMS}`")))
}

fn parse_starts(option: &ParseNestedMeta, per_replica: bool) -> Result<Rate> {
    const HINT: &str = "a rate is a whole number above zero for each second, minute or hour, in \
        quotes: \"10/s\", \"600/m\", \"5/h\"";
    let text: LitStr = option
        .value()?
        .parse()
        .map_err(|error| Error::new(error.span(), HINT))?;
    let parse = |written: String| {
        let (starts, unit) = written.split_once('/')?;
        let seconds = match unit.trim() {
            "s" => 1,
            "m" => 60,
            "h" => 3600,
            _ => return None,
        };
        let starts = starts.trim().parse().ok().filter(|starts| *starts > 0)?;
        Some(Rate {
            starts,
            period: Duration::from_secs(seconds),
            per_replica,
            span: text.span(),
        })
    };
    parse(text.value()).ok_or_else(|| Error::new(text.span(), HINT))
}
