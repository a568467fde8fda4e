CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT NOT NULL, total_cents BIGINT NOT NULL);

-- No key: it is `handled` that keeps an order from being invoiced twice.
CREATE TABLE invoices (order_id TEXT NOT NULL, total_cents BIGINT NOT NULL);
CREATE INDEX invoices_by_order ON invoices (order_id);

CREATE TABLE sales (customer TEXT PRIMARY KEY, orders BIGINT NOT NULL, total_cents BIGINT NOT NULL);

-- Events that are committed and not yet published. Times are milliseconds since 1970.
CREATE TABLE outbox (id TEXT PRIMARY KEY, channel TEXT NOT NULL, payload TEXT NOT NULL, due BIGINT NOT NULL);
CREATE INDEX outbox_by_due ON outbox (due);

-- The messages whose effects are committed.
CREATE TABLE handled (subscription TEXT NOT NULL, message_id TEXT NOT NULL, at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (subscription, message_id));
