-- Returns whether anything can be claimed, whether the quarantine has entries that nobody holds, whether
-- the subscription is paused, the group's last delivered id, whether others have a part in the group and
-- if so the oldest id that may be unfinished, and the bytes of the newest unread entry.
-- KEYS: channel, retry, quarantine, paused. ARGV: group, consumer, claim_idle.
local channel, retry, quarantine, group = KEYS[1], KEYS[2], KEYS[3], ARGV[1]

local function has_idle(key)
  return #redis.call('XPENDING', key, group, 'IDLE', ARGV[3], '-', '+', 1) > 0
end

local function newest_after(key, id)
  return redis.call('XREVRANGE', key, '+', '(' .. id, 'COUNT', 1)[1]
end

local claimable = has_idle(channel) or has_idle(retry)
local quarantined = has_idle(quarantine) or newest_after(quarantine, find_group(quarantine, group).delivered)

local shared = claimable
for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', channel, group)) do
  shared = shared or consumer[2] ~= ARGV[2]
end
local oldest = shared and redis.call('XPENDING', channel, group)[2]

local delivered = find_group(channel, group).delivered
local newest = newest_after(channel, delivered)
local bytes = newest and size_of(newest) or 0
local paused = redis.call('EXISTS', KEYS[4])
return { claimable and 1 or 0, quarantined and 1 or 0, paused, delivered, shared and 1 or 0, oldest, bytes }
