//! The accessors of session and request values.

use proc_macro2::TokenStream;
use quote::quote;

use super::{ident, output, prefixed, slot};
use crate::model::{Factory, Kind};

pub(super) fn accessor(factory: &Factory, factories: &[&Factory]) -> TokenStream {
    let Some(lifetime) = lifetime(factory) else {
        return TokenStream::new();
    };
    let arguments = factory.parameters.iter().map(|parameter| {
        let (field, shared) = (ident(parameter), prefixed("__shared", parameter));
        match parameter.as_str() {
            "hooks" | "trigger" => quote!(&frame.#field),
            name if factories
                .iter()
                .any(|it| it.kind.is_scoped() && it.name == name) =>
            {
                quote!(self.#shared().await?)
            }
            _ => quote!(&self.__singletons.#field),
        }
    });
    let (cfg, key, slot, output) = (&factory.cfg, &factory.name, slot(factory), output(factory));
    let (name, shared) = (ident(key), prefixed("__shared", key));
    let doc = format!(
        "The {} from `{}`, made on the first read.",
        factory.kind.noun(),
        factory.site.file
    );
    quote! {
        #cfg impl Ctx {
            #[doc = #doc]
            pub async fn #name(&self) -> Result<&#output, rt::ContextError> {
                Ok(self.#shared().await?)
            }

            async fn #shared(&self) -> Result<&Arc<#output>, rt::ContextError> {
                let frame = self.__scopes.frame(#lifetime, #key)?;
                frame.get(#key, &frame.values.#name, #slot::make((#(#arguments,)*))).await
            }
        }
    }
}

pub(super) fn make_eager(factories: &[&Factory]) -> TokenStream {
    let reads = factories
        .iter()
        .filter(|factory| factory.eager)
        .filter_map(|factory| {
            let (cfg, name, own) = (&factory.cfg, ident(&factory.name), lifetime(factory)?);
            Some(quote!(#cfg if lifetime == #own { self.#name().await?; }))
        });
    reads.collect()
}

fn lifetime(factory: &Factory) -> Option<TokenStream> {
    match factory.kind {
        Kind::Bus | Kind::Singleton => None,
        Kind::Session => Some(quote!(rt::Lifetime::Session)),
        Kind::Request => Some(quote!(rt::Lifetime::Request)),
    }
}
