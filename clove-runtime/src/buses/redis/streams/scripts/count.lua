-- Returns a subscription's backlog (nil where Redis cannot tell), pending and delayed counts, or nil if
-- it does not exist.
-- KEYS: channel, retry, delayed. ARGV: group.
local function group_of(key)
  for _, group in ipairs(redis.call('EXISTS', key) == 1 and redis.call('XINFO', 'GROUPS', key) or {}) do
    if group[2] == ARGV[1] then return { pending = group[6], delivered = group[8], lag = group[12] } end
  end
end

local channel, retry = group_of(KEYS[1]), group_of(KEYS[2]) or { pending = 0 }
local retries, delayed = redis.call('XLEN', KEYS[2]), redis.call('ZCARD', KEYS[3])
if not channel then return false end
local backlog = channel.lag
if not backlog and #redis.call('XRANGE', KEYS[1], '(' .. channel.delivered, '+', 'COUNT', 1) == 0 then backlog = 0 end
backlog = backlog and backlog + math.max(0, retries - retry.pending)
return { backlog or false, channel.pending + retry.pending, delayed }
