mod order_created;

mod inline {
    use clove_runtime::prelude::*;

    #[consumer(
        bus = "rabbit_orders",
        channel = "orders.created",
        subscription = "billing"
    )]
    async fn handle(_: String) -> Result<()> {
        Err(reject("the other bus"))
    }
}
