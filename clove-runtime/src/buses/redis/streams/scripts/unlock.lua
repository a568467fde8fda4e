-- Lets the lock lapse now. The member stays, so that the next holder knows whose entries to inherit.
-- KEYS: lock. ARGV: holder.
if redis.call('ZREM', KEYS[1], ARGV[1]) == 1 then redis.call('ZADD', KEYS[1], 0, ARGV[1]) end
return 0
