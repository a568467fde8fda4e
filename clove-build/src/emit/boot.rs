//! The code that makes the buses and singletons, in order. Each is `None` if it could not be made.

use proc_macro2::TokenStream;
use quote::quote;

use super::{ident, prefixed, slot};
use crate::model::{Factory, Kind};

pub(super) fn body(factories: &[&Factory]) -> TokenStream {
    // Whatever needs `bus` comes after the last bus.
    let split = factories
        .iter()
        .rposition(|factory| factory.kind == Kind::Bus)
        .map_or(0, |last| last + 1);
    let (before, after) = factories.split_at(split);
    let (before, after) = (
        before.iter().map(|it| make(it)),
        after.iter().map(|it| make(it)),
    );
    let fields = |kind| {
        factories
            .iter()
            .filter(move |factory| factory.kind == kind)
            .map(|factory| {
                let (cfg, name, made) = (&factory.cfg, ident(&factory.name), variable(factory));
                quote!(#cfg #name: #made?,)
            })
    };
    let (publishers, singletons) = (fields(Kind::Bus), fields(Kind::Singleton));
    quote! {
        let (service_hooks, bus_hooks) = (Some(boot.service_hooks.clone()), Some(boot.bus_hooks.clone()));
        #(#before)*
        let value_bus = (|| Some(Arc::new(Buses { #(#publishers)* })))();
        #(#after)*
        let singletons = Singletons { bus: value_bus?, #(#singletons)* };
        Some(Self { __singletons: Arc::new(singletons), __scopes: boot.scopes() })
    }
}

fn make(factory: &Factory) -> TokenStream {
    let (name, field) = (&factory.name, ident(&factory.name));
    let (method, replacement, hooks) = match factory.kind {
        Kind::Bus => (quote!(bus), quote!(overrides.bus.#field), "bus"),
        Kind::Singleton => (quote!(singleton), quote!(overrides.#field), "service"),
        Kind::Session | Kind::Request => return TokenStream::new(),
    };
    let needed = factory
        .parameters
        .iter()
        .map(|parameter| match parameter.as_str() {
            "hooks" => prefixed(hooks, "hooks"),
            name => prefixed("value", name),
        });
    let arguments: Vec<_> = (0..factory.parameters.len())
        .map(|index| prefixed("argument", &index.to_string()))
        .collect();
    let (cfg, made, slot) = (&factory.cfg, variable(factory), slot(factory));
    let (file, line) = (&factory.site.file, factory.site.line as u32);
    quote! {
        #cfg let #made = {
            let factory = match (#(&#needed,)*) {
                (#(Some(#arguments),)*) => Some(#slot::make((#(#arguments,)*))),
                _ => None,
            };
            boot.#method(#name, rt::Location { file: #file, line: #line }, #replacement, factory).await
        };
    }
}

fn variable(factory: &Factory) -> proc_macro2::Ident {
    prefixed(
        if factory.kind == Kind::Bus {
            "publisher"
        } else {
            "value"
        },
        &factory.name,
    )
}
