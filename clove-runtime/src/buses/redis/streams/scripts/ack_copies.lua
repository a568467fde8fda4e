-- The retry stream and the quarantine have one group each, so what that has acked can go.
-- KEYS: stream. ARGV: group, then ids.
redis.call('XACK', KEYS[1], unpack(ARGV))
return redis.call('XDEL', KEYS[1], unpack(ARGV, 2))
