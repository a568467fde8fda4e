-- Takes over idle entries, oldest first. It stops before a suspect (an entry that may have killed a
-- process). With `alone` it takes nothing else.
-- KEYS: stream. ARGV: group, consumer, claim_idle, count, suspect_from, max_deliveries, alone,
-- then the ids that the caller holds already.
-- Returns {{entry, deliveries}..}, how many had been deleted, and whether a suspect is next.
local key, group, count = KEYS[1], ARGV[1], tonumber(ARGV[4])
local suspect_from, max_deliveries, alone = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7] == '1'
local held = {}
for i = 8, #ARGV do held[ARGV[i]] = true end

local claimed, deleted, bytes = {}, 0, 0
for _, pending in ipairs(redis.call('XPENDING', key, group, 'IDLE', ARGV[3], '-', '+', count + #ARGV - 7)) do
  local id, deliveries = pending[1], pending[4]
  if not held[id] then
    local is_suspect = deliveries >= suspect_from and deliveries < max_deliveries
    if is_suspect ~= alone then return { claimed, deleted, is_suspect and 1 or 0 } end
    local entry = redis.call('XCLAIM', key, group, ARGV[2], 0, id)[1]
    if entry then
      claimed[#claimed + 1] = { entry, deliveries + 1 }
      for _, value in ipairs(entry[2]) do bytes = bytes + #value end
      if #claimed == count or bytes > 4194304 then break end
    else
      -- Redis 6.2 leaves a deleted entry pending.
      redis.call('XACK', key, group, id)
      deleted = deleted + 1
    end
  end
end
return { claimed, deleted, 0 }
