//! `#[consumer]`.

mod limits;
mod options;
mod retry;
mod values;

use std::time::Duration;

use limits::{Breaker, Rate};
use options::{Channel, Options, Validate};
use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use retry::Backoff;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Error, FnArg, Ident, ItemFn, LitStr, Result, Signature, Type};

use crate::factory::first_argument;
use crate::scan;

const NOT_AN_APPLICATION: &str = "this consumer would never run, because this crate's build.rs does \
    not call `clove_build::generate()`. To share a handler, export it from here as a plain `async fn`, \
    and call it from a `#[consumer]` in the application";

pub(crate) fn expand(options: TokenStream, function: &ItemFn) -> TokenStream {
    register(options, function).unwrap_or_else(Error::into_compile_error)
}

fn register(options: TokenStream, function: &ItemFn) -> Result<TokenStream> {
    let (options, signature) = (Options::parse(options)?, &function.sig);
    let handler = Handler::parse(signature, options.batch.is_some())?;
    let description = description(function, handler.payload);
    if scan::has_syntax_error() {
        return Ok(TokenStream::new());
    }
    let buses = scan::buses().ok_or_else(|| Error::new(Span::call_site(), NOT_AN_APPLICATION))?;
    let bus_field = bus_field(&options.bus, &buses)?;

    let Options {
        bus,
        subscription,
        max_in_flight,
        retry,
        ordered,
        ..
    } = &options;
    let (channel, pattern) = match &options.channel {
        Channel::Literal(name) => (quote!(#name), false),
        Channel::Pattern(selector) => (quote!(#selector), true),
        Channel::Typed(path) => (
            quote_spanned!(path.span()=> __rt::bare_channel(#path)),
            false,
        ),
    };
    let function = signature.ident.unraw().to_string();
    let attempts = optional(retry.attempts.map(|attempts| quote!(#attempts)));
    let within = optional(retry.within.map(duration));
    let breaker = optional(options.breaker.as_ref().map(breaker));
    let rate = optional(options.rate.as_ref().map(rate));
    let backoff = optional(retry.backoff.as_ref().map(backoff));
    let timeout = optional(options.timeout.map(duration));
    let (schema, flaw) = handler.schema(options.validate.as_ref());
    let (decode, call) = (handler.decode(&options), handler.call());
    let batch = optional(options.batch.map(|(size, wait)| {
        let wait = duration(wait);
        quote!(__rt::BatchPolicy { size: #size as usize, wait: #wait })
    }));
    let body = match options.batch {
        None => quote! {
            let __rt::Input::One(__message) = __input else { ::core::unreachable!() };
            #decode
        },
        Some(_) => quote! {
            let __rt::Input::Batch(__batch) = __input else { ::core::unreachable!() };
            let (__payload, __message) = __batch.decode(|__message| {
                #decode
                ::core::result::Result::Ok(__payload)
            });
            if __payload.is_empty() {
                return ::core::result::Result::Ok(());
            }
        },
    };
    Ok(quote! {
        #[allow(clippy::all, clippy::pedantic)]
        const _: () = {
            use crate::__clove::rt as __rt;
            static __NAME: ::std::sync::OnceLock<::std::string::String> = ::std::sync::OnceLock::new();
            #schema
            fn __run<'a>(
                __ctx: &'a crate::Ctx,
                __input: __rt::Input<'a>,
                __format: &'a __rt::Format,
            ) -> __rt::BoxFuture<'a, __rt::Result<()>> {
                // Fails to compile if `#[cfg]` has removed the bus.
                let _ = &__ctx.bus.#bus_field;
                ::std::boxed::Box::pin(async move {
                    #body
                    #call
                })
            }
            __rt::inventory::submit!(crate::__clove::Registered(__rt::Registration {
                module: module_path!(),
                function: #function,
                line: line!(),
                name: &__NAME,
                bus: #bus,
                channel: #channel,
                pattern: #pattern,
                subscription: #subscription,
                max_in_flight: #max_in_flight as usize,
                retry: __rt::RetryPolicy { attempts: #attempts, within: #within, backoff: #backoff },
                timeout: #timeout,
                batch: #batch,
                ordered: #ordered,
                breaker: #breaker,
                rate: #rate,
                description: #description,
                flaw: || #flaw,
                run: __run,
            }));
        };
    })
}

/// What the AsyncAPI document says of the consumer.
fn description(function: &ItemFn, payload: &Type) -> TokenStream {
    let docs = function
        .attrs
        .iter()
        .filter(|attribute| attribute.path().is_ident("doc"));
    let lines = docs.filter_map(|attribute| Some(&attribute.meta.require_name_value().ok()?.value));
    quote! {
        __rt::if_asyncapi!({
            __rt::Description {
                docs: concat!(#(#lines, "\n"),*),
                schema: |generator| {
                    #[allow(unused_imports)]
                    use __rt::NoSchema as _;
                    __rt::Probe::<#payload>(::core::marker::PhantomData).schema(generator)
                },
            }
        } else { () })
    }
}

fn bus_field(bus: &LitStr, buses: &[String]) -> Result<Ident> {
    let name = bus.value();
    if buses.contains(&name) {
        return Ok(Ident::new_raw(&name, bus.span()));
    }
    let hint = match buses {
        [] => format!("create src/bus/{name}.rs with a `#[bus]` function"),
        _ => scan::suggest(&name, buses),
    };
    Err(Error::new(
        bus.span(),
        format!("there is no bus `{name}` in src/bus/; {hint}"),
    ))
}

struct Handler<'a> {
    signature: &'a Signature,
    payload: &'a Type,
    /// The `&Ctx` and `&Message` parameters, where it has them.
    context: Vec<&'a Type>,
}

impl<'a> Handler<'a> {
    fn parse(signature: &'a Signature, is_batch: bool) -> Result<Self> {
        const SHAPE: &str =
            "a handler takes the payload, then optionally `&Ctx`, then optionally `&Message`";
        if signature.asyncness.is_none() {
            return Err(Error::new_spanned(
                signature.fn_token,
                "a handler must be async: write `async fn`",
            ));
        }
        if !signature.generics.params.is_empty() {
            return Err(Error::new_spanned(
                &signature.generics,
                "a handler cannot be generic: name the payload's type",
            ));
        }
        let types = signature.inputs.iter().map(|input| match input {
            FnArg::Typed(typed) => Ok(&*typed.ty),
            FnArg::Receiver(_) => Err(Error::new_spanned(
                input,
                "a handler is a free function: remove `self`",
            )),
        });
        let types = types.collect::<Result<Vec<_>>>()?;
        let Some((&payload, context)) = types.split_first() else {
            return Err(Error::new(signature.paren_token.span.join(), SHAPE));
        };
        if matches!(payload, Type::Reference(_)) {
            return Err(Error::new_spanned(
                payload,
                format!("{SHAPE}; take the payload by value"),
            ));
        }
        let not_a_list = || {
            Error::new_spanned(
                payload,
                "a batch handler takes `Vec<T>`, then optionally `&Ctx` and `&[Message]`",
            )
        };
        let payload = if is_batch {
            first_argument(payload, "Vec").ok_or_else(not_a_list)?
        } else {
            payload
        };
        let misplaced = context
            .iter()
            .enumerate()
            .find(|(index, ty)| *index > 1 || !matches!(ty, Type::Reference(_)));
        match misplaced {
            Some((_, ty)) => Err(Error::new_spanned(ty, SHAPE)),
            None => Ok(Self {
                signature,
                payload,
                context: context.to_vec(),
            }),
        }
    }

    /// The static that holds the compiled schema, and the expression that says what is wrong with it.
    fn schema(&self, validate: Option<&Validate>) -> (TokenStream, TokenStream) {
        let none = quote!(::core::option::Option::None);
        let Some(&Validate::Schema(span)) = validate else {
            return (TokenStream::new(), none);
        };
        let hint = "`validate` needs a feature: add `features = [\"validate\"]` to clove-runtime in Cargo.toml";
        let (missing, payload) = (Error::new(span, hint).into_compile_error(), self.payload);
        let schema = quote! {
            __rt::if_validate!({
                static __SCHEMA: ::std::sync::LazyLock<__rt::Schema> =
                    ::std::sync::LazyLock::new(__rt::Schema::of::<#payload>);
            } else { #missing });
        };
        (
            schema,
            quote!(__rt::if_validate!({ __SCHEMA.flaw() } else { #none })),
        )
    }

    /// Statements that leave the checked payload in `__payload`.
    fn decode(&self, options: &Options) -> TokenStream {
        let payload = self.payload;
        let decoded = match &options.validate {
            Some(Validate::Function(_)) => quote!(_),
            _ => quote!(#payload),
        };
        let mut value = quote_spanned!(here(payload)=> <#decoded as __rt::Payload>::decode(__format, __message.body())?);
        if let Channel::Typed(path) = &options.channel {
            value = quote_spanned!(here(path)=> __rt::consumed_as::<#decoded>(#path, #value));
        }
        match &options.validate {
            None => quote!(let __payload = #value;),
            Some(Validate::Function(check)) => {
                quote_spanned!(here(check)=> let __payload: #payload = __rt::Check::check(#check, #value)?;)
            }
            Some(Validate::Schema(_)) => quote! {
                let __payload = #value;
                __rt::if_validate!({ __SCHEMA.enforce(__format, __message.body())? } else {});
            },
        }
    }

    fn call(&self) -> TokenStream {
        let name = &self.signature.ident;
        let context = self.context.iter().enumerate().map(|(index, ty)| {
            let is_message = index == 1 || (self.context.len() == 1 && refers_to(ty, "Message"));
            Ident::new(if is_message { "__message" } else { "__ctx" }, here(ty))
        });
        let span = match &self.signature.output {
            syn::ReturnType::Type(_, returned) => here(returned),
            syn::ReturnType::Default => here(name),
        };
        quote_spanned!(span=> __rt::HandlerResult::into_result(#name(__payload #(, #context)*).await))
    }
}

fn refers_to(ty: &Type, name: &str) -> bool {
    let Type::Reference(reference) = ty else {
        return false;
    };
    let target = if let Type::Slice(slice) = &*reference.elem {
        &slice.elem
    } else {
        &reference.elem
    };
    matches!(&**target, Type::Path(path) if path.path.segments.last().is_some_and(|last| last.ident == name))
}

/// Errors point at the user's tokens, while names resolve as the macro's own do.
fn here(tokens: &impl Spanned) -> Span {
    tokens.span().resolved_at(Span::call_site())
}

fn backoff(
    &Backoff {
        base,
        factor,
        max,
        jitter,
    }: &Backoff,
) -> TokenStream {
    let (base, max) = (duration(base), duration(max));
    quote!(__rt::Backoff { base: #base, factor: #factor, max: #max, jitter: #jitter })
}

fn breaker(&Breaker { failures, max }: &Breaker) -> TokenStream {
    let max = duration(max);
    quote!(__rt::BreakerPolicy { failures: #failures, max: #max })
}

fn rate(
    &Rate {
        starts,
        period,
        per_replica,
        ..
    }: &Rate,
) -> TokenStream {
    let period = duration(period);
    quote!(__rt::RatePolicy { starts: #starts, period: #period, per_replica: #per_replica })
}

fn duration(duration: Duration) -> TokenStream {
    let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
    quote!(::core::time::Duration::new(#seconds, #nanos))
}

fn optional(value: Option<TokenStream>) -> TokenStream {
    value.map_or_else(
        || quote!(::core::option::Option::None),
        |value| quote!(::core::option::Option::Some(#value)),
    )
}
