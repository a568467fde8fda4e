//! Credentials that change while the application runs, such as a cloud's access tokens.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use tokio::time::sleep;

use crate::Result;
use crate::buses::shared::with_timeout;

const RENEW_EVERY: Duration = Duration::from_secs(60);

/// A user name and a password.
type Login = (String, String);

/// The application's function that gives the current login.
#[derive(Clone)]
pub(super) struct Credentials(Arc<dyn Fn() -> BoxFuture<'static, Result<Login>> + Send + Sync>);

impl Credentials {
    pub(super) fn new<F>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Login>> + Send + 'static,
    {
        Self(Arc::new(move || fetch().boxed()))
    }

    pub(super) async fn fetch(&self) -> Result<Login> {
        let login = self.0().await;
        login.map_err(|error| error.context("the `credentials` function failed"))
    }

    /// Runs for ever. A server may close a connection whose token has expired.
    pub(super) async fn keep_logged_in(self, mut connection: MultiplexedConnection) {
        loop {
            sleep(RENEW_EVERY).await;
            if let Err(error) = with_timeout(RENEW_EVERY, self.log_in(&mut connection)).await {
                tracing::warn!("a connection to Redis could not renew its login: {error}");
            }
        }
    }

    async fn log_in(&self, connection: &mut MultiplexedConnection) -> Result<()> {
        let (user, password) = self.fetch().await?;
        Ok(redis::cmd("AUTH")
            .arg(user)
            .arg(password)
            .exec_async(connection)
            .await?)
    }
}
