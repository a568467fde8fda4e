-- Returns a subscription's backlog (nil where Redis cannot tell), pending and delayed counts, or nil if
-- it does not exist.
-- KEYS: channel, retry, quarantine, delayed. ARGV: group.
local unread_copies, pending_copies = 0, 0
for _, key in ipairs({ KEYS[2], KEYS[3] }) do
  local pending = (find_group(key, ARGV[1]) or { pending = 0 }).pending
  pending_copies = pending_copies + pending
  unread_copies = unread_copies + math.max(0, redis.call('XLEN', key) - pending)
end

local channel, delayed = find_group(KEYS[1], ARGV[1]), redis.call('ZCARD', KEYS[4])
if not channel then return false end
local backlog = channel.lag
if not backlog and #redis.call('XRANGE', KEYS[1], '(' .. channel.delivered, '+', 'COUNT', 1) == 0 then backlog = 0 end
return { backlog and backlog + unread_copies or false, channel.pending + pending_copies, delayed }
