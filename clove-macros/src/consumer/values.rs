//! Parses the values that the options of `#[consumer]` are made of.

use std::time::Duration;

use proc_macro2::Span;
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, Lit, LitStr, Result, parenthesized};

use crate::scan::suggest;

const LONGEST_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);

pub(super) fn text(input: syn::parse::ParseStream) -> Result<LitStr> {
    let text: LitStr = input.parse()?;
    if text.value().trim().is_empty() {
        return Err(Error::new(text.span(), "this name cannot be empty"));
    }
    Ok(text)
}

pub(super) fn count(option: &ParseNestedMeta, most: u32) -> Result<u32> {
    let hint = format!(
        "`{}` must be a whole number from 1 to {most}",
        name_of(option)
    );
    let literal: Lit = option
        .value()?
        .parse()
        .map_err(|error| Error::new(error.span(), &hint))?;
    let count = if let Lit::Int(number) = &literal {
        number.base10_parse().ok()
    } else {
        None
    };
    count
        .filter(|count| (1..=most).contains(count))
        .ok_or_else(|| Error::new_spanned(literal, hint))
}

pub(super) fn duration(option: &ParseNestedMeta) -> Result<(Duration, Span)> {
    let hint = format!(
        "`{}` must be a duration above zero and up to 30 days, in quotes with its unit: \"250ms\", \"30s\", \"5m\"",
        name_of(option)
    );
    let literal: LitStr = option
        .value()?
        .parse()
        .map_err(|error| Error::new(error.span(), &hint))?;
    let valid = humantime::parse_duration(&literal.value())
        .ok()
        .filter(|it| !it.is_zero() && *it <= LONGEST_DURATION);
    valid
        .map(|duration| (duration, literal.span()))
        .ok_or_else(|| Error::new(literal.span(), hint))
}

pub(super) fn nested(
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

pub(super) fn set<T>(option: &ParseNestedMeta, slot: &mut Option<T>, value: T) -> Result<()> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(Error::new_spanned(
            &option.path,
            format!("`{}` is given twice: remove one", name_of(option)),
        )),
    }
}

pub(super) fn name_of(option: &ParseNestedMeta) -> String {
    option.path.to_token_stream().to_string()
}

pub(super) fn unknown(option: &ParseNestedMeta, known: &[&str]) -> Error {
    let name = name_of(option);
    option.error(format!(
        "unknown option `{name}`; {}",
        suggest(&name, known)
    ))
}

/// Whether the option stands alone, with no value and no list.
pub(super) fn is_bare(option: &ParseNestedMeta) -> bool {
    option.input.is_empty() || option.input.peek(syn::Token![,])
}
