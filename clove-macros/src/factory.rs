//! `#[bus]`, `#[service]` and `#[di]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{
    Error, FnArg, GenericArgument, ItemFn, LitStr, Pat, PathArguments, Result, ReturnType, Type,
};

use crate::scan;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Bus,
    Service,
    Di,
}

pub(crate) fn expand(kind: Kind, options: TokenStream, function: &ItemFn) -> TokenStream {
    let checked = check_options(kind, options).and_then(|()| Factory::parse(kind, function));
    if scan::buses().is_none() {
        return checked
            .err()
            .map(Error::into_compile_error)
            .unwrap_or_default();
    }
    let (output, make) = match checked {
        Ok(factory) => (factory.output(), factory.make()),
        // An error in place of the type silences every use of the value.
        Err(error) => {
            let message = error.to_string();
            (
                quote_spanned!(error.span()=> [(); ::core::compile_error!(#message)]),
                quote!(loop {}),
            )
        }
    };
    let path = format!("::{}", function.sig.ident);
    let slot = quote!(
        crate::__clove::Slot<{ crate::__clove::rt::slot_key(concat!(module_path!(), #path)) }>
    );
    let provided = quote!(<Self as crate::__clove::rt::Provides>::Output);
    let declaration = quote_spanned!(output.span()=> type Output = #output;);
    quote! {
        #[doc(hidden)]
        impl crate::__clove::rt::Provides for #slot {
            #declaration
        }
        #[allow(unused_variables, clippy::all, clippy::pedantic)]
        impl #slot {
            pub(crate) async fn make(
                __arguments: <Self as crate::__clove::rt::Needs>::Arguments<'_>,
            ) -> crate::__clove::rt::Result<#provided> {
                #make
            }
        }
    }
}

/// The build script reads the options. They are checked here, where an error can point at a token.
fn check_options(kind: Kind, options: TokenStream) -> Result<()> {
    const LIFETIMES: [&str; 3] = ["singleton", "session", "request"];
    if kind != Kind::Di {
        let hint = "this attribute takes no options: the name comes from the file, and `#[di]` has the lifetimes";
        return if options.is_empty() {
            Ok(())
        } else {
            Err(Error::new_spanned(options, hint))
        };
    }
    let mut has_lifetime = false;
    let parser =
        syn::meta::parser(
            |option| match option.path.to_token_stream().to_string().as_str() {
                "eager" if option.input.peek(syn::Token![=]) => {
                    Err(option.error("write `eager` alone, or leave it out"))
                }
                "eager" => Ok(()),
                "lifetime" => {
                    let lifetime: LitStr = option.value()?.parse()?;
                    has_lifetime = LIFETIMES.contains(&lifetime.value().as_str());
                    let unknown = || {
                        format!(
                            "unknown lifetime; {}",
                            scan::suggest(&lifetime.value(), &LIFETIMES)
                        )
                    };
                    has_lifetime
                        .then_some(())
                        .ok_or_else(|| Error::new(lifetime.span(), unknown()))
                }
                name => Err(option.error(format!(
                    "unknown option `{name}`; {}",
                    scan::suggest(name, &["lifetime", "eager"])
                ))),
            },
        );
    parser.parse2(options)?;
    let missing =
        "`#[di]` needs a lifetime: add `lifetime = \"request\"`, `\"session\"` or `\"singleton\"`";
    has_lifetime
        .then_some(())
        .ok_or_else(|| Error::new(Span::call_site(), missing))
}

struct Factory<'a> {
    kind: Kind,
    function: &'a ItemFn,
    parameters: Vec<&'a Type>,
    value: &'a Type,
    fallible: bool,
}

impl<'a> Factory<'a> {
    fn parse(kind: Kind, function: &'a ItemFn) -> Result<Self> {
        let signature = &function.sig;
        if !signature.generics.params.is_empty() {
            return Err(Error::new_spanned(
                &signature.generics,
                "a factory cannot be generic: name the types",
            ));
        }
        let ReturnType::Type(_, returned) = &signature.output else {
            let hint = "a factory returns the value that it provides: add `-> T` or `-> Result<T>`";
            return Err(Error::new(signature.ident.span(), hint));
        };
        let inside_result = first_argument(returned, "Result");
        let value = inside_result.unwrap_or(returned);
        if kind != Kind::Bus && matches!(value, Type::ImplTrait(_)) {
            let hint = "`ctx` must be able to name this type: return the concrete type, or a `Box<dyn Trait>`";
            return Err(Error::new_spanned(value, hint));
        }
        let parameters = signature
            .inputs
            .iter()
            .map(parameter)
            .collect::<Result<_>>()?;
        Ok(Self {
            kind,
            function,
            parameters,
            value,
            fallible: inside_result.is_some(),
        })
    }

    fn output(&self) -> TokenStream {
        match self.kind {
            Kind::Bus => quote!(crate::__clove::rt::BoxBus),
            Kind::Service | Kind::Di => self.value.to_token_stream(),
        }
    }

    fn make(&self) -> TokenStream {
        let arguments = self.parameters.iter().enumerate().map(|(index, ty)| {
            let span = ty.span().resolved_at(Span::call_site());
            let index = syn::Index {
                index: index as u32,
                span,
            };
            match ty {
                Type::Reference(_) => quote_spanned!(span=> __arguments.#index),
                _ => quote_spanned!(span=> ::core::clone::Clone::clone(__arguments.#index)),
            }
        });
        let name = &self.function.sig.ident;
        let wait = self.function.sig.asyncness.map(|_| quote!(.await));
        let fail = self
            .fallible
            .then(|| quote!(.map_err(::core::convert::Into::<crate::__clove::rt::Error>::into)?));
        let value = quote!(#name(#(#arguments),*) #wait #fail);
        match self.kind {
            Kind::Bus => {
                let span = self.value.span().resolved_at(Span::call_site());
                quote_spanned!(span=> let __bus = #value; ::core::result::Result::Ok(crate::__clove::rt::Bus::boxed(__bus)))
            }
            Kind::Service | Kind::Di => quote!(::core::result::Result::Ok(#value)),
        }
    }
}

fn parameter(input: &FnArg) -> Result<&Type> {
    let FnArg::Typed(typed) = input else {
        return Err(Error::new_spanned(
            input,
            "a factory is a free function: remove `self`",
        ));
    };
    if !matches!(*typed.pat, Pat::Ident(_)) {
        return Err(Error::new_spanned(
            &typed.pat,
            "parameters are injected by name: write the name of a service",
        ));
    }
    match &*typed.ty {
        Type::Reference(reference) if reference.mutability.is_none() => Ok(&typed.ty),
        ty if first_argument(ty, "Arc").is_some() => Ok(ty),
        ty => Err(Error::new_spanned(
            ty,
            "an injected value is shared: take it as `&T` or `Arc<T>`",
        )),
    }
}

/// The `T` in `Wrapper<T, ..>`, for any wrapper whose name ends with `suffix`.
pub(crate) fn first_argument<'a>(ty: &'a Type, suffix: &str) -> Option<&'a Type> {
    let Type::Path(path) = ty else { return None };
    let last = path
        .path
        .segments
        .last()
        .filter(|last| last.ident.to_string().ends_with(suffix))?;
    let PathArguments::AngleBracketed(arguments) = &last.arguments else {
        return None;
    };
    match arguments.args.first()? {
        GenericArgument::Type(inner) => Some(inner),
        _ => None,
    }
}
