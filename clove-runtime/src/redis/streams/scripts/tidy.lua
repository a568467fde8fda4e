-- Removes consumer names that hold nothing, and retries that were acked and left behind.
-- KEYS: channel, retry. ARGV: group, consumer, claim_idle, whether this consumer is leaving.
local group = ARGV[1]
for _, key in ipairs(KEYS) do
  for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', key, group)) do
    local name, pending, idle = consumer[2], consumer[4], consumer[6]
    local gone = idle > tonumber(ARGV[3])
    if name == ARGV[2] then gone = ARGV[4] == '1' end
    -- Deleting a consumer discards what it has pending.
    if gone and pending == 0 then redis.call('XGROUP', 'DELCONSUMER', key, group, name) end
  end
end

local groups = redis.call('XINFO', 'GROUPS', KEYS[2])
if #groups == 1 and redis.call('XLEN', KEYS[2]) > 0 then
  local oldest, delivered = redis.call('XPENDING', KEYS[2], group)[2], groups[1][8]
  redis.call('XTRIM', KEYS[2], 'MINID', oldest or delivered)
  if not oldest then redis.call('XDEL', KEYS[2], delivered) end
end
return 0
