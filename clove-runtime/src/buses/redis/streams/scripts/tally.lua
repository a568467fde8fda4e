-- Adds the next entries to the tally. ARGV: channel, subscription.
-- Returns that subscription's letters (nil if entries remain), and whether the tally was started afresh.
local position, added, read, bytes = counted_to(), {}, 0, 0
local is_at_end = false
while not is_at_end and read < 1000 and bytes < 4194304 do
  -- Small pages, since a letter may be large.
  local page = redis.call('XRANGE', dead, '(' .. position, '+', 'COUNT', 8)
  is_at_end = #page < 8
  for _, entry in ipairs(page) do
    local name = owner_of(entry[2])
    if name then added[name] = (added[name] or 0) + 1 end
    bytes = bytes + size_of(entry)
    position, read = entry[1], read + 1
  end
end

if read > 0 then
  redis.call('ZINCRBY', tally, read, 'total')
  for name, count in pairs(added) do redis.call('ZINCRBY', tally, count, name) end
  redis.call('ZREMRANGEBYSCORE', tally, '-inf', '-inf')
  redis.call('ZADD', tally, '-inf', position)
end
if not is_at_end then return { false, 0 } end

local function count_of(name)
  return tonumber(redis.call('ZSCORE', tally, name) or 0)
end

if count_of('total') ~= redis.call('XLEN', dead) then
  redis.call('ZREMRANGEBYRANK', tally, 0, -1)
  return { false, 1 }
end
return { count_of(owner(ARGV[1], ARGV[2])), 0 }
