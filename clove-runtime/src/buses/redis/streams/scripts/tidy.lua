-- Removes consumer names that hold nothing, and retries that were acked and left behind. Notes in
-- the channel's mark how far it has been read.
-- KEYS: channel, retry, quarantine, mark. ARGV: group, consumer, claim_idle, 'leave' or 'stay'.
local group = ARGV[1]
for _, key in ipairs({ KEYS[1], KEYS[2], KEYS[3] }) do
  for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', key, group)) do
    local name, pending, idle = consumer[2], consumer[4], consumer[6]
    local gone = idle > tonumber(ARGV[3])
    if name == ARGV[2] then gone = ARGV[4] == 'leave' end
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

local noted = redis.call('ZRANGE', KEYS[4], 0, 0)[1]
local delivered = find_group(KEYS[1], group).delivered
if noted and precedes(noted, delivered) then
  -- A full server lets a script go on once it has removed something.
  redis.call('ZREM', KEYS[4], noted)
  redis.call('ZADD', KEYS[4], 0, delivered)
end
return 0
