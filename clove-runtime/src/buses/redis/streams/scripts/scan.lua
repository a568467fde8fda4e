-- Returns whether anything can be claimed, the group's last delivered id, whether others have a part in
-- the group and if so the oldest id that may be unfinished, and the bytes of the newest unread entry.
-- KEYS: channel, retry. ARGV: group, consumer, claim_idle.
local claimable = 0
for _, key in ipairs(KEYS) do
  claimable = claimable + #redis.call('XPENDING', key, ARGV[1], 'IDLE', ARGV[3], '-', '+', 1)
end

local delivered
for _, group in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
  if group[2] == ARGV[1] then delivered = group[8] end
end

local shared = claimable > 0
for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', KEYS[1], ARGV[1])) do
  shared = shared or consumer[2] ~= ARGV[2]
end
local oldest = shared and redis.call('XPENDING', KEYS[1], ARGV[1])[2]

local newest, bytes = redis.call('XREVRANGE', KEYS[1], '+', '(' .. delivered, 'COUNT', 1)[1], 0
for _, value in ipairs(newest and newest[2] or {}) do bytes = bytes + #value end
return { claimable, delivered, shared and 1 or 0, oldest, bytes }
