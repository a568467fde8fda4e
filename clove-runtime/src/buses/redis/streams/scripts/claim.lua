-- Takes over idle entries, oldest first.
-- KEYS: stream, lock. ARGV: group, consumer, the least idle time, count, then ids to skip.
-- Returns {{entry, deliveries}..}, and how many had been deleted.
local key, group, count = KEYS[1], ARGV[1], tonumber(ARGV[4])
local held = {}
for i = 5, #ARGV do held[ARGV[i]] = true end

local claimed, deleted, bytes = {}, 0, 0
for _, pending in ipairs(redis.call('XPENDING', key, group, 'IDLE', ARGV[3], '-', '+', count + #ARGV - 4)) do
  local id, deliveries = pending[1], pending[4]
  if not held[id] then
    local entry = redis.call('XCLAIM', key, group, ARGV[2], 0, id)[1]
    if entry then
      claimed[#claimed + 1] = { entry, math.min(deliveries + 1, 1000000) }
      bytes = bytes + size_of(entry)
      if #claimed == count or bytes > 4194304 then break end
    else
      -- Redis 6.2 leaves a deleted entry pending.
      redis.call('XACK', key, group, id)
      deleted = deleted + 1
    end
  end
end
return { claimed, deleted }
