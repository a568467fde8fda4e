-- Reads new entries without blocking. Returns the reply and, if that is nil, the last delivered ids.
-- KEYS: the streams, then the lock. ARGV: the arguments of XREADGROUP.
local reply = redis.call('XREADGROUP', unpack(ARGV))
local delivered = {}
for i = 1, reply and 0 or #KEYS - 1 do
  for _, group in ipairs(redis.call('XINFO', 'GROUPS', KEYS[i])) do
    if group[2] == ARGV[2] then delivered[i] = group[8] end
  end
end
return { reply, delivered }
