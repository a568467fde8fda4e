//! Parses and checks the options of `#[consumer]`.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, Lit, LitStr, Path, Result, Token, parenthesized};

use super::limits::{Breaker, Rate, parse_breaker, parse_rate};
use super::retry::{Retry, parse_retry};
use super::values::{count, duration, is_bare, name_of, nested, set, text, unknown};
use crate::scan::suggest;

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
    pub(super) ordered: bool,
    pub(super) breaker: Option<Breaker>,
    pub(super) rate: Option<Rate>,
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
            "ordered",
            "breaker",
            "rate",
        ];
        let mut bus = None;
        let mut channel = None;
        let mut subscription = None;
        let mut max_in_flight = None;
        let mut retry = None;
        let mut timeout = None;
        let mut validate = None;
        let mut batch = None;
        let mut ordered = None;
        let mut breaker = None;
        let mut rate = None;
        syn::meta::parser(|option| match name_of(&option).as_str() {
            "bus" => set(&option, &mut bus, text(option.value()?)?),
            "channel" => set(&option, &mut channel, parse_channel(&option)?),
            "subscription" => set(&option, &mut subscription, text(option.value()?)?),
            "max_in_flight" => set(
                &option,
                &mut max_in_flight,
                count(&option, u16::MAX.into())?,
            ),
            "retry" => set(&option, &mut retry, parse_retry(&option)?),
            "timeout" => set(&option, &mut timeout, duration(&option)?.0),
            "validate" => set(&option, &mut validate, parse_validate(&option)?),
            "batch" => set(&option, &mut batch, parse_batch(&option)?),
            "ordered" if is_bare(&option) => set(&option, &mut ordered, ()),
            "ordered" => Err(option.error("`ordered` takes no value: write it alone")),
            "breaker" => set(&option, &mut breaker, parse_breaker(&option)?),
            "rate" => set(&option, &mut rate, parse_rate(&option)?),
            _ => Err(unknown(&option, KNOWN)),
        })
        .parse2(tokens)?;

        if batch.is_some_and(|(size, _)| size * max_in_flight.unwrap_or(1) > u16::MAX.into()) {
            return Err(Error::new(
                Span::call_site(),
                "`max_in_flight` times the batch's `size` is over 65535: lower one of them",
            ));
        }
        if let (Some(Rate { span, .. }), Some(_)) = (&rate, batch) {
            let reason = "`rate` counts starts of a handler, and with `batch` that would not limit \
                the messages: remove one of them";
            return Err(Error::new(*span, reason));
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
            retry: retry.unwrap_or(Retry {
                attempts: Some(1),
                within: None,
                backoff: None,
            }),
            timeout,
            validate,
            batch,
            ordered: ordered.is_some(),
            breaker,
            rate,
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
            format!(
                "unknown form of channel; {}",
                suggest(other, &["pattern", "literal"])
            ),
        )),
    }
}

fn parse_validate(option: &ParseNestedMeta) -> Result<Validate> {
    if !option.input.peek(Token![=]) {
        return Ok(Validate::Schema(syn::spanned::Spanned::span(&option.path)));
    }
    let hint =
        "write `validate` alone to enforce the JSON Schema, or `validate = path::to::function`";
    option
        .value()?
        .parse()
        .map(Validate::Function)
        .map_err(|error| Error::new(error.span(), hint))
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
