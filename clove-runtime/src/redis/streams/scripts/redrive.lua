-- Moves a dead letter to its subscription's retry stream, unless someone else just did.
-- KEYS: dead, retry. ARGV: the letter's id, then the fields.
if #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1]) == 0 then return 0 end
redis.call('XADD', KEYS[2], '*', unpack(ARGV, 2))
return redis.call('XDEL', KEYS[1], ARGV[1])
