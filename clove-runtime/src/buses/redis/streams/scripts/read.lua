-- Reads new entries without blocking. Returns the reply and, if that is nil, the last delivered ids.
-- KEYS: the streams, then the lock. ARGV: the arguments of XREADGROUP.
local reply = redis.call('XREADGROUP', unpack(ARGV))
local delivered = {}
for i = 1, reply and 0 or #KEYS - 1 do
  delivered[i] = find_group(KEYS[i], ARGV[2]).delivered
end
return { reply, delivered }
