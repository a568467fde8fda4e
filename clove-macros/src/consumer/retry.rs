//! The `retry(..)` option.

use std::time::Duration;

use syn::meta::ParseNestedMeta;
use syn::{Error, Lit, LitBool, Result};

use super::values::{count, duration, name_of, nested, set, unknown};

const DEFAULT_MAX_BACKOFF: Duration = Duration::from_secs(30);
/// For `within` alone, which would otherwise retry without a pause for all that time.
const PATIENT_BACKOFF: Backoff = Backoff {
    base: Duration::from_secs(1),
    factor: 2.0,
    max: Duration::from_secs(300),
    jitter: true,
};

pub(super) struct Retry {
    pub(super) attempts: Option<u32>,
    pub(super) within: Option<Duration>,
    pub(super) backoff: Option<Backoff>,
}

pub(super) struct Backoff {
    pub(super) base: Duration,
    pub(super) factor: f64,
    pub(super) max: Duration,
    pub(super) jitter: bool,
}

pub(super) fn parse_retry(retry: &ParseNestedMeta) -> Result<Retry> {
    let mut parsed = Retry {
        attempts: None,
        within: None,
        backoff: None,
    };
    nested(retry, "retry(attempts = 5)", |option| {
        match name_of(&option).as_str() {
            "attempts" => set(&option, &mut parsed.attempts, count(&option, u32::MAX)?),
            "within" => set(&option, &mut parsed.within, duration(&option)?.0),
            "backoff" => set(&option, &mut parsed.backoff, parse_backoff(&option)?),
            _ => Err(unknown(&option, &["attempts", "within", "backoff"])),
        }
    })?;
    if parsed.within.is_some() {
        parsed.backoff.get_or_insert(PATIENT_BACKOFF);
    } else if parsed.attempts.is_none() {
        let hint = "`retry` needs a limit: add `attempts = 5`, or `within = \"1h\"`";
        return Err(Error::new_spanned(&retry.path, hint));
    }
    Ok(parsed)
}

fn parse_backoff(backoff: &ParseNestedMeta) -> Result<Backoff> {
    let (mut base, mut factor, mut max, mut jitter) = (None, None, None, None);
    nested(
        backoff,
        "backoff(base = \"250ms\")",
        |option| match name_of(&option).as_str() {
            "base" => set(&option, &mut base, duration(&option)?),
            "factor" => set(&option, &mut factor, parse_factor(&option)?),
            "max" => set(&option, &mut max, duration(&option)?),
            "jitter" => set(
                &option,
                &mut jitter,
                option.value()?.parse::<LitBool>()?.value,
            ),
            _ => Err(unknown(&option, &["base", "factor", "max", "jitter"])),
        },
    )?;
    let no_base = || {
        Error::new_spanned(
            &backoff.path,
            "`backoff` needs a first delay: add `base = \"250ms\"`",
        )
    };
    let (base, base_span) = base.ok_or_else(no_base)?;
    let max = match max {
        Some((max, span)) if max < base => {
            return Err(Error::new(span, "`max` is shorter than `base`: raise it"));
        }
        None if DEFAULT_MAX_BACKOFF < base => {
            return Err(Error::new(
                base_span,
                "`base` is longer than the default `max` of 30s: add a longer `max`",
            ));
        }
        max => max.map_or(DEFAULT_MAX_BACKOFF, |(max, _)| max),
    };
    Ok(Backoff {
        base,
        factor: factor.unwrap_or(2.0),
        max,
        jitter: jitter.unwrap_or(true),
    })
}

fn parse_factor(option: &ParseNestedMeta) -> Result<f64> {
    let literal: Lit = option.value()?.parse()?;
    let factor = match &literal {
        Lit::Int(number) => number.base10_parse::<f64>().ok(),
        Lit::Float(number) => number.base10_parse().ok(),
        _ => None,
    };
    let valid = factor.filter(|factor| factor.is_finite() && *factor >= 1.0);
    valid.ok_or_else(|| {
        Error::new_spanned(
            literal,
            "`factor` must be a number of at least 1, such as 2",
        )
    })
}
