-- Returns a subscription's backlog (nil where Redis cannot tell), pending and delayed counts.
-- KEYS: channel, retry, delayed. ARGV: group.
local function group_of(key)
  for _, group in ipairs(redis.call('EXISTS', key) == 1 and redis.call('XINFO', 'GROUPS', key) or {}) do
    if group[2] == ARGV[1] then return { pending = group[6], delivered = group[8], lag = group[12] } end
  end
  return { pending = 0, lag = 0 }
end

local channel, retry = group_of(KEYS[1]), group_of(KEYS[2])
local backlog = channel.lag
if not backlog and #redis.call('XRANGE', KEYS[1], '(' .. channel.delivered, '+', 'COUNT', 1) == 0 then backlog = 0 end
backlog = backlog and backlog + math.max(0, redis.call('XLEN', KEYS[2]) - retry.pending)
return { backlog or false, channel.pending + retry.pending, redis.call('ZCARD', KEYS[3]) }
