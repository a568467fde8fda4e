//! Serves HTTP beside the consumers. Each request is a request scope, and the generated `Ctx` is an
//! extractor.

use std::task::{Context, Poll};

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tower_layer::Layer;
use tower_service::Service;

use crate::app::{Application, Task};
use crate::context::{Lifetime, open_scope};
use crate::{App, AppBuilder, Trigger};

impl<C: Application> AppBuilder<C> {
    /// Serves `routes` at `address`, inside a [`ScopeLayer`], for as long as the consumers run.
    ///
    /// A shutdown stops both from taking more, lets running requests finish, drains what they published,
    /// and only then tears down. A port that cannot be bound fails the boot.
    pub fn serve(
        self,
        address: impl Into<String>,
        routes: impl FnOnce(&App<C>) -> Router + Send + 'static,
    ) -> Self {
        self.listen("http", address.into(), false, |app| {
            routes(app).layer(ScopeLayer::new(app.ctx()))
        })
    }

    /// Serves the [`probes`] at `address`. They keep answering through a shutdown.
    pub fn serve_probes(self, address: impl Into<String>) -> Self {
        self.listen("probes", address.into(), true, probes)
    }

    fn listen(
        self,
        name: &str,
        address: String,
        outlasts_drain: bool,
        routes: impl FnOnce(&App<C>) -> Router + Send + 'static,
    ) -> Self {
        let prepare = move |app: App<C>| {
            async move {
                let listener = TcpListener::bind(&address)
                    .await
                    .map_err(|error| format!("cannot listen on {address:?}: {error}"))?;
                tracing::info!("listening on http://{}", listener.local_addr()?);
                let server = axum::serve(listener, routes(&app));
                let stop = async move {
                    if outlasts_drain {
                        std::future::pending().await
                    } else {
                        app.stopping().await
                    }
                };
                Ok(async { Ok(server.with_graceful_shutdown(stop).await?) }.boxed())
            }
            .boxed()
        };
        self.with_task(Task {
            name: name.to_owned(),
            prepare: Box::new(prepare),
            outlasts_drain,
        })
    }
}

/// `GET /livez` and `GET /readyz`: 200 or 503 by [`App::is_live`] and [`App::is_ready`], with
/// [`App::health`] as the body.
pub fn probes<C: Application, S: Clone + Send + Sync + 'static>(app: &App<C>) -> Router<S> {
    let probe = |passes: fn(&App<C>) -> bool| {
        let app = app.clone();
        get(async move || {
            (
                if passes(&app) {
                    StatusCode::OK
                } else {
                    StatusCode::SERVICE_UNAVAILABLE
                },
                axum::Json(app.health()),
            )
        })
    };
    Router::new()
        .route("/livez", probe(App::is_live))
        .route("/readyz", probe(App::is_ready))
}

/// Opens a request scope with [`Trigger::Http`] around each request, and tears it down when the handler
/// has returned or the client has gone. If an eager value fails, the answer is 500.
#[derive(Clone)]
pub struct ScopeLayer<C>(C);

impl<C> ScopeLayer<C> {
    /// Requests are scopes inside `ctx`.
    pub fn new(ctx: C) -> Self {
        Self(ctx)
    }
}

impl<C: Clone, S> Layer<S> for ScopeLayer<C> {
    type Service = Scoped<C, S>;

    fn layer(&self, inner: S) -> Scoped<C, S> {
        Scoped {
            ctx: self.0.clone(),
            inner,
        }
    }
}

/// The service that [`ScopeLayer`] makes.
#[derive(Clone)]
pub struct Scoped<C, S> {
    ctx: C,
    inner: S,
}

impl<C, S> Service<Request> for Scoped<C, S>
where
    C: Application,
    S: Service<Request, Response = Response, Future: Send, Error: Send> + Clone + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        // The one that was polled ready is the one to call.
        let fresh = self.clone();
        let Self { ctx, mut inner } = std::mem::replace(self, fresh);
        Box::pin(async move {
            let trigger = Trigger::Http {
                method: request.method().to_string(),
                path: request.uri().path().to_owned(),
            };
            let scope = match open_scope(&ctx, Lifetime::Request, trigger).await {
                Ok(scope) => scope,
                Err(error) => {
                    tracing::error!(
                        "a request's scope could not be opened: {}",
                        crate::Error::from(error)
                    );
                    return Ok(StatusCode::INTERNAL_SERVER_ERROR.into_response());
                }
            };
            request.extensions_mut().insert(C::clone(&scope));
            let response = inner.call(request).await;
            scope.close().await;
            response
        })
    }
}

#[doc(hidden)]
pub mod __private {
    pub use axum::extract::FromRequestParts;
    pub use axum::http::request::Parts;

    pub type Rejection = (super::StatusCode, &'static str);

    pub fn extract<C: Clone + Send + Sync + 'static>(parts: &super::Parts) -> Result<C, Rejection> {
        let fix = "the `Ctx` extractor needs `.layer(clove_runtime::axum::ScopeLayer::new(app.ctx()))` on its router";
        parts
            .extensions
            .get()
            .cloned()
            .ok_or((super::StatusCode::INTERNAL_SERVER_ERROR, fix))
    }
}
