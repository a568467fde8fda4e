-- Takes or renews a subscription's lock, and returns whether the caller holds it. The lock's one member
-- is its latest holder, as '<replica>:<turn>:<consumer>', scored with when the lock lapses.
-- KEYS: channel, retry, quarantine, lock. ARGV: group, consumer, holder, the lease in ms, whether this
-- is a renewal, whether the subscription is ordered.
local lock, group, consumer, holder, lease = KEYS[4], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local is_renewal, is_ordered = ARGV[5] == '1', ARGV[6] == '1'
local streams = { KEYS[1], KEYS[2], KEYS[3] }

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local last = redis.call('ZRANGE', lock, 0, 0, 'WITHSCORES')
local last_replica, last_consumer = string.match(last[1] or '', '^(%x+):%d+:(.*)$')
if is_renewal then
  if last[1] and last[1] ~= holder then return 0 end
elseif last[1] and tonumber(last[2]) >= now and last_replica ~= string.match(holder, '^%x+') then
  return 0
end

-- Whether a replica that takes no turns, such as one that is not ordered, is at work on an entry.
local function has_other_worker(stream)
  for _, each in ipairs(redis.call('XPENDING', stream, group)[4] or {}) do
    local name, count = each[1], tonumber(each[2])
    if name ~= last_consumer
      and #redis.call('XPENDING', stream, group, 'IDLE', lease, '-', '+', count, name) < count then
      return true
    end
  end
end

-- Makes every pending entry the caller's, and marks it as released. Its delivery count stays.
local function inherit(stream)
  local after = '0-0'
  repeat
    local ids = {}
    for i, pending in ipairs(redis.call('XPENDING', stream, group, '(' .. after, '+', 1000)) do
      ids[i] = pending[1]
    end
    local count = #ids
    if count == 0 then return end
    after = ids[count]
    ids[count + 1], ids[count + 2], ids[count + 3] = 'TIME', 1, 'JUSTID'
    redis.call('XCLAIM', stream, group, consumer, 0, unpack(ids))
  until count < 1000
end

if is_ordered and not is_renewal then
  for _, stream in ipairs(streams) do
    if has_other_worker(stream) then return 0 end
  end
  for _, stream in ipairs(streams) do inherit(stream) end
end

-- A full server lets a script go on once it has run a command that removes.
redis.call('ZREMRANGEBYRANK', lock, 0, -1)
redis.call('ZADD', lock, string.format('%.0f', now + lease), holder)
return 1
