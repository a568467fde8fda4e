-- The retry stream has one group, so what that has acked can go.
-- KEYS: retry. ARGV: group, then ids.
redis.call('XACK', KEYS[1], unpack(ARGV))
return redis.call('XDEL', KEYS[1], unpack(ARGV, 2))
