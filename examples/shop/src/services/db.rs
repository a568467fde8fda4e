use std::time::Duration;

use clove_runtime::prelude::*;
use sqlx::AnyPool;
use sqlx::any::AnyPoolOptions;

use super::config::Config;

/// PostgreSQL or SQLite, with the tables created.
#[service]
async fn db(config: &Config, hooks: &Hooks) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let is_sqlite = config.database_url.starts_with("sqlite");
    // SQLite has one writer at a time.
    let options = AnyPoolOptions::new()
        .max_connections(if is_sqlite { 1 } else { 16 })
        .acquire_timeout(Duration::from_secs(10));
    let pool = options.connect(&config.database_url).await?;
    let closing = pool.clone();
    hooks.on_destroy(|| async move { closing.close().await });

    let mut transaction = pool.begin().await?;
    if !is_sqlite {
        // Replicas that start together would otherwise collide.
        sqlx::raw_sql("DO 'BEGIN PERFORM pg_advisory_xact_lock(1); END'")
            .execute(&mut *transaction)
            .await?;
    }
    // `CREATE INDEX IF NOT EXISTS` locks its table, and could deadlock with a replica that is at work.
    let exists = if is_sqlite {
        "SELECT 1 FROM sqlite_master WHERE name = 'handled'"
    } else {
        "SELECT 1 WHERE to_regclass('handled') IS NOT NULL"
    };
    if sqlx::query(exists)
        .fetch_optional(&mut *transaction)
        .await?
        .is_none()
    {
        sqlx::raw_sql(include_str!("../schema.sql"))
            .execute(&mut *transaction)
            .await?;
    }
    transaction.commit().await?;
    Ok(pool)
}
