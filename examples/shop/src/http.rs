//! The routes.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use clove_runtime::{App, Error};
use serde_json::{Value, json};

use crate::Ctx;
use crate::events::{CUSTOMER_SEEN, CustomerSeen, MAX_CENTS, ORDER_CREATED, Order};

pub fn routes(app: &App<Ctx>) -> Router {
    Router::new()
        .route("/orders", post(place_order))
        .route("/orders/{id}", get(show_order))
        .route(
            "/online",
            get(async |ctx: Ctx| Json(ctx.online.list())).post(heartbeat),
        )
        .route("/metrics", get(async |ctx: Ctx| ctx.metrics.render()))
        .merge(clove_runtime::axum::probes(app))
}

/// 201 for a new order, and 200 for a repeat of one. It needs the database, and not the broker.
async fn place_order(
    ctx: Ctx,
    Json(order): Json<Order>,
) -> Result<(StatusCode, Json<Value>), Refusal> {
    check_name("id", &order.id)?;
    check_name("customer", &order.customer)?;
    if !(1..=MAX_CENTS).contains(&order.total_cents) {
        return Err(Refusal(
            StatusCode::UNPROCESSABLE_ENTITY,
            format!("total_cents must be from 1 to {MAX_CENTS}"),
        ));
    }
    let mut transaction = ctx.db.begin().await?;
    let insert = sqlx::query(
        "INSERT INTO orders (id, customer, total_cents) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
    );
    if insert
        .bind(&order.id)
        .bind(&order.customer)
        .bind(order.total_cents)
        .execute(&mut *transaction)
        .await?
        .rows_affected()
        == 1
    {
        ctx.outbox
            .commit(transaction, ORDER_CREATED, &order.id, &order)
            .await?;
        return Ok((StatusCode::CREATED, Json(json!({ "id": order.id }))));
    }
    let earlier =
        sqlx::query_as("SELECT customer, total_cents FROM orders WHERE id = $1").bind(&order.id);
    match earlier.fetch_one(&mut *transaction).await? {
        earlier if (order.customer, order.total_cents) == earlier => {
            Ok((StatusCode::OK, Json(json!({ "id": order.id }))))
        }
        _ => Err(Refusal(
            StatusCode::CONFLICT,
            "another order has this id".to_owned(),
        )),
    }
}

async fn show_order(ctx: Ctx, Path(id): Path<String>) -> Result<Json<Value>, Refusal> {
    check_name("id", &id)?;
    let query = "SELECT customer, total_cents, (SELECT COUNT(*) FROM invoices WHERE order_id = $1) FROM orders WHERE id = $1";
    let found: Option<(String, i64, i64)> = sqlx::query_as(query)
        .bind(&id)
        .fetch_optional(&*ctx.db)
        .await?;
    let (customer, total_cents, invoices) = found.ok_or(Refusal(
        StatusCode::NOT_FOUND,
        "no order has this id".to_owned(),
    ))?;
    Ok(Json(
        json!({ "id": id, "customer": customer, "total_cents": total_cents, "invoiced": invoices > 0 }),
    ))
}

async fn heartbeat(ctx: Ctx, Json(seen): Json<CustomerSeen>) -> Result<StatusCode, Refusal> {
    check_name("customer", &seen.customer)?;
    ctx.bus.presence.publish(CUSTOMER_SEEN, &seen).await?;
    Ok(StatusCode::ACCEPTED)
}

fn check_name(field: &str, value: &str) -> Result<(), Refusal> {
    // In bytes: with its channel, an id must fit the 255 that RabbitMQ allows.
    if (1..=100).contains(&value.len()) && !value.contains(char::is_control) {
        return Ok(());
    }
    Err(Refusal(
        StatusCode::UNPROCESSABLE_ENTITY,
        format!("{field} must have 1 to 100 bytes, and no control characters"),
    ))
}

struct Refusal(StatusCode, String);

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        tracing::error!("a request failed: {}", error.into());
        Self(StatusCode::SERVICE_UNAVAILABLE, "try again".to_owned())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
