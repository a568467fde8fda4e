//! Parses and checks the options of `#[consumer]`.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, Lit, LitBool, LitStr, Path, Result, Token, parenthesized};

use crate::scan::suggest;

const LONGEST_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);
const DEFAULT_MAX_BACKOFF: Duration = Duration::from_secs(30);

pub(super) struct Options {
    pub(super) bus: LitStr,
    pub(super) channel: Channel,
    pub(super) subscription: LitStr,
    pub(super) max_in_flight: u32,
    pub(super) retry: Retry,
    pub(super) timeout: Option<Duration>,
    pub(super) validate: Option<Validate>,
    /// The size and the wait.
    pub(super) batch: Option<(u32, Duration)>,
}

pub(super) enum Channel {
    Literal(LitStr),
    Pattern(LitStr),
    Typed(Path),
}

pub(super) enum Validate {
    Schema(Span),
    Function(Path),
}

pub(super) struct Retry {
    pub(super) attempts: u32,
    pub(super) backoff: Option<Backoff>,
}

pub(super) struct Backoff {
    pub(super) base: Duration,
    pub(super) factor: f64,
    pub(super) max: Duration,
    pub(super) jitter: bool,
}

impl Options {
    pub(super) fn parse(tokens: TokenStream) -> Result<Self> {
        const KNOWN: &[&str] = &[
            "bus",
            "channel",
            "subscription",
            "max_in_flight",
            "retry",
            "timeout",
            "validate",
            "batch",
        ];
        let (mut bus, mut channel, mut subscription) = (None, None, None);
        let (mut max_in_flight, mut retry, mut timeout, mut validate) = (None, None, None, None);
        let mut batch = None;
        syn::meta::parser(|option| match name_of(&option).as_str() {
            "bus" => set(&option, &mut bus, text(option.value()?)?),
            "channel" => set(&option, &mut channel, parse_channel(&option)?),
            "subscription" => set(&option, &mut subscription, text(option.value()?)?),
            "max_in_flight" => set(&option, &mut max_in_flight, count(&option, u16::MAX.into())?),
            "retry" => set(&option, &mut retry, parse_retry(&option)?),
            "timeout" => set(&option, &mut timeout, duration(&option)?.0),
            "validate" => set(&option, &mut validate, parse_validate(&option)?),
            "batch" => set(&option, &mut batch, parse_batch(&option)?),
            _ => Err(unknown(&option, KNOWN)),
        })
        .parse2(tokens)?;

        if batch.is_some_and(|(size, _)| size * max_in_flight.unwrap_or(1) > u16::MAX.into()) {
            return Err(Error::new(
                Span::call_site(),
                "`max_in_flight` times the batch's `size` is over 65535: lower one of them",
            ));
        }
        let missing = |example| {
            Error::new(
                Span::call_site(),
                format!("this consumer needs one more option: add `{example}`"),
            )
        };
        Ok(Self {
            bus: bus.ok_or_else(|| missing("bus = \"..\""))?,
            channel: channel.ok_or_else(|| missing("channel = \"..\""))?,
            subscription: subscription.ok_or_else(|| missing("subscription = \"..\""))?,
            max_in_flight: max_in_flight.unwrap_or(1),
            retry: retry.unwrap_or(Retry { attempts: 1, backoff: None }),
            timeout,
            validate,
            batch,
        })
    }
}

fn parse_channel(option: &ParseNestedMeta) -> Result<Channel> {
    let input = option.value()?;
    if input.peek(Lit) {
        let name = text(input)?;
        if !name.value().contains(['*', '#', '>']) {
            return Ok(Channel::Literal(name));
        }
        let quoted = name.token();
        let hint = format!(
            "this channel contains `*`, `#` or `>`: write `pattern({quoted})` to match many channels, or \
             `literal({quoted})` if that is its exact name"
        );
        return Err(Error::new(name.span(), hint));
    }
    let path: Path = input.parse()?;
    if !input.peek(syn::token::Paren) {
        return Ok(Channel::Typed(path));
    }
    let inside;
    parenthesized!(inside in input);
    match path.to_token_stream().to_string().as_str() {
        "pattern" => text(&inside).map(Channel::Pattern),
        "literal" => text(&inside).map(Channel::Literal),
        other => Err(Error::new_spanned(
            path,
            format!("unknown form of channel; {}", suggest(other, &["pattern", "literal"])),
        )),
    }
}

fn parse_validate(option: &ParseNestedMeta) -> Result<Validate> {
    if !option.input.peek(Token![=]) {
        return Ok(Validate::Schema(syn::spanned::Spanned::span(&option.path)));
    }
    let hint =
        "write `validate` alone to enforce the JSON Schema, or `validate = path::to::function`";
    option.value()?.parse().map(Validate::Function).map_err(|error| Error::new(error.span(), hint))
}

fn parse_retry(retry: &ParseNestedMeta) -> Result<Retry> {
    let (mut attempts, mut backoff) = (None, None);
    nested(retry, "retry(attempts = 5)", |option| match name_of(&option).as_str() {
        "attempts" => set(&option, &mut attempts, count(&option, u32::MAX)?),
        "backoff" => set(&option, &mut backoff, parse_backoff(&option)?),
        _ => Err(unknown(&option, &["attempts", "backoff"])),
    })?;
    match attempts {
        None => Err(Error::new_spanned(&retry.path, "`retry` needs a limit: add `attempts = 5`")),
        Some(attempts) => Ok(Retry { attempts, backoff }),
    }
}

fn parse_batch(batch: &ParseNestedMeta) -> Result<(u32, Duration)> {
    const EXAMPLE: &str = "batch(size = 100, wait = \"50ms\")";
    let (mut size, mut wait) = (None, None);
    nested(batch, EXAMPLE, |option| match name_of(&option).as_str() {
        "size" => set(&option, &mut size, count(&option, u16::MAX.into())?),
        "wait" => set(&option, &mut wait, duration(&option)?.0),
        _ => Err(unknown(&option, &["size", "wait"])),
    })?;
    size.zip(wait).ok_or_else(|| {
        Error::new_spanned(
            &batch.path,
            format!("`batch` needs a size and a wait: write `{EXAMPLE}`"),
        )
    })
}

fn parse_backoff(backoff: &ParseNestedMeta) -> Result<Backoff> {
    let (mut base, mut factor, mut max, mut jitter) = (None, None, None, None);
    nested(backoff, "backoff(base = \"250ms\")", |option| match name_of(&option).as_str() {
        "base" => set(&option, &mut base, duration(&option)?),
        "factor" => set(&option, &mut factor, parse_factor(&option)?),
        "max" => set(&option, &mut max, duration(&option)?),
        "jitter" => set(&option, &mut jitter, option.value()?.parse::<LitBool>()?.value),
        _ => Err(unknown(&option, &["base", "factor", "max", "jitter"])),
    })?;
    let no_base = || {
        Error::new_spanned(&backoff.path, "`backoff` needs a first delay: add `base = \"250ms\"`")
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
    Ok(Backoff { base, factor: factor.unwrap_or(2.0), max, jitter: jitter.unwrap_or(true) })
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
        Error::new_spanned(literal, "`factor` must be a number of at least 1, such as 2")
    })
}

fn text(input: syn::parse::ParseStream) -> Result<LitStr> {
    let text: LitStr = input.parse()?;
    if text.value().trim().is_empty() {
        return Err(Error::new(text.span(), "this name cannot be empty"));
    }
    Ok(text)
}

fn count(option: &ParseNestedMeta, most: u32) -> Result<u32> {
    let hint = format!("`{}` must be a whole number from 1 to {most}", name_of(option));
    let literal: Lit = option.value()?.parse().map_err(|error| Error::new(error.span(), &hint))?;
    let count = if let Lit::Int(number) = &literal { number.base10_parse().ok() } else { None };
    count
        .filter(|count| (1..=most).contains(count))
        .ok_or_else(|| Error::new_spanned(literal, hint))
}

fn duration(option: &ParseNestedMeta) -> Result<(Duration, Span)> {
    let hint = format!(
        "`{}` must be a duration above zero and up to 30 days, in quotes with its unit: \"250ms\", \"30s\", \"5m\"",
        name_of(option)
    );
    let literal: LitStr =
        option.value()?.parse().map_err(|error| Error::new(error.span(), &hint))?;
    let valid = humantime::parse_duration(&literal.value())
        .ok()
        .filter(|it| !it.is_zero() && *it <= LONGEST_DURATION);
    valid.map(|duration| (duration, literal.span())).ok_or_else(|| Error::new(literal.span(), hint))
}

fn nested(
    option: &ParseNestedMeta,
    example: &str,
    each: impl FnMut(ParseNestedMeta) -> Result<()>,
) -> Result<()> {
    if !option.input.peek(syn::token::Paren) {
        return Err(Error::new_spanned(
            &option.path,
            format!("this option takes a list: write `{example}`"),
        ));
    }
    let inside;
    parenthesized!(inside in option.input);
    syn::meta::parser(each).parse2(inside.parse()?)
}

fn set<T>(option: &ParseNestedMeta, slot: &mut Option<T>, value: T) -> Result<()> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(Error::new_spanned(
            &option.path,
            format!("`{}` is given twice: remove one", name_of(option)),
        )),
    }
}

fn name_of(option: &ParseNestedMeta) -> String {
    option.path.to_token_stream().to_string()
}

fn unknown(option: &ParseNestedMeta, known: &[&str]) -> Error {
    let name = name_of(option);
    option.error(format!("unknown option `{name}`; {}", suggest(&name, known)))
}
