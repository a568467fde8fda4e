//! The attributes of Clove. Use them through `clove_runtime::prelude`.

mod consumer;
mod factory;
mod scan;

use proc_macro::TokenStream;
use quote::quote;
use syn::ItemFn;

use factory::Kind;

/// Declares a bus. The function in `src/bus/events.rs` becomes `ctx.bus.events`.
///
/// It returns `impl Bus` or `Result<impl Bus>`, may be `async`, and runs once at boot. Its
/// parameters are injected as for [`service`](macro@service).
#[proc_macro_attribute]
pub fn bus(options: TokenStream, item: TokenStream) -> TokenStream {
    annotate(item, |function| {
        factory::expand(Kind::Bus, options.into(), function)
    })
}

/// Declares a singleton. The function in `src/services/invoices.rs` becomes `ctx.invoices`.
///
/// It returns a `pub` type or a `Result` of one, may be `async`, and runs once at boot. Each
/// parameter is the service or value of that name, as `&T` or `Arc<T>`. `bus: &Buses` is every
/// publisher, and `hooks: &Hooks` registers teardown.
#[proc_macro_attribute]
pub fn service(options: TokenStream, item: TokenStream) -> TokenStream {
    annotate(item, |function| {
        factory::expand(Kind::Service, options.into(), function)
    })
}

/// Declares a value with a lifetime. The function in `src/di/unit_of_work.rs` becomes
/// `ctx.unit_of_work().await?`, or a plain field if it is a singleton.
///
/// | Option | Meaning |
/// |---|---|
/// | `lifetime = "request"` | Required: `"singleton"`, `"session"` or `"request"`. Each delivery is a request. |
/// | `eager` | Makes the value when its scope opens, and not on the first read. |
///
/// Parameters are injected as for [`service`](macro@service). `trigger: &Trigger` says what opened
/// the scope.
#[proc_macro_attribute]
pub fn di(options: TokenStream, item: TokenStream) -> TokenStream {
    annotate(item, |function| {
        factory::expand(Kind::Di, options.into(), function)
    })
}

/// Declares a consumer: an `async fn` under `src/consumers/` that takes the payload, then optionally
/// `&Ctx`, then optionally `&Message`, and returns `Result<(), E>`.
///
/// | Option | Meaning |
/// |---|---|
/// | `bus = "events"` | Required: a file in `src/bus/`. |
/// | `channel = "orders.created"` | Required: a string, a `Channel` constant, `pattern("orders.#")` or `literal("user.#1")`. |
/// | `subscription = "billing"` | Required: the durable identity that replicas share. |
/// | `max_in_flight = 8` | Handlers running at once. Default 1. |
/// | `retry(attempts = 5)` | Runs of the handler, the first included. Default 1. |
/// | `retry(.., backoff(base = "250ms", factor = 2, max = "30s", jitter = true))` | The wait between them. Only `base` is required. |
/// | `retry(within = "24h")` | Retries until this long after the first failure. Without `backoff`, it backs off from 1 s to 5 min. |
/// | `breaker`, `breaker(failures = 5, max = "30s")` | After that many failures in a row, stops reading and probes with one message at a time. |
/// | `rate = "10/s"`, `rate(per_replica = "10/s")` | Starts of the handler for each second (`s`), minute (`m`) or hour (`h`). |
/// | `ordered` | Messages with one key run one at a time and in order, over all replicas and through retries. |
/// | `timeout = "30s"` | Cancels the handler, as a failure. Default none. |
/// | `batch(size = 100, wait = "50ms")` | The handler takes `Vec<T>`, and `&[Message]` in place of `&Message`. |
/// | `validate` | Enforces the payload's `schemars::JsonSchema`. Needs the `validate` feature. |
/// | `validate = path::to::check` | Runs `fn(&T) -> Result<(), E>` or `fn(T) -> Result<T, E>` first. |
#[proc_macro_attribute]
pub fn consumer(options: TokenStream, item: TokenStream) -> TokenStream {
    annotate(item, |function| consumer::expand(options.into(), function))
}

/// The item is always emitted unchanged, so that a mistake in an attribute causes one error.
fn annotate(
    item: TokenStream,
    register: impl FnOnce(&ItemFn) -> proc_macro2::TokenStream,
) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    let registration = match syn::parse2::<ItemFn>(item.clone()) {
        Ok(function) => register(&function),
        // rustc reports the syntax error itself.
        Err(_) if scan::has_syntax_error() => quote!(),
        Err(error) => syn::Error::new(error.span(), "Clove's attributes go on a function")
            .into_compile_error(),
    };
    quote!(#item #registration).into()
}
