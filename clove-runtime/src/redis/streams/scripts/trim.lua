-- Trims towards a length, never past what some group has yet to ack.
-- KEYS: stream. ARGV: max_len, how many groups it should have.
-- Returns the entries removed, those left, the group furthest behind, and the number of groups.
local function precedes(a, b)
  local a_ms, a_seq = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_seq = string.match(b, '(%d+)-(%d+)')
  -- As text, since Lua's numbers cannot hold 64 bits.
  if a_ms == b_ms then a_ms, b_ms = a_seq, b_seq end
  return #a_ms < #b_ms or (#a_ms == #b_ms and a_ms < b_ms)
end

local length = redis.call('XLEN', KEYS[1])
local excess = math.min(length - tonumber(ARGV[1]), 100000)
local groups = length > 0 and redis.call('XINFO', 'GROUPS', KEYS[1]) or {}
if excess <= 0 or #groups < tonumber(ARGV[2]) then return { 0, length, false, #groups } end

local floor, slowest = false, false
for _, group in ipairs(groups) do
  local needed = redis.call('XPENDING', KEYS[1], group[2])[2] or group[8]
  if not floor or precedes(needed, floor) then floor, slowest = needed, group[2] end
end

local removed
if floor then
  removed = redis.call('XTRIM', KEYS[1], 'MINID', '~', floor, 'LIMIT', excess)
else
  removed = redis.call('XTRIM', KEYS[1], 'MAXLEN', '~', ARGV[1], 'LIMIT', excess)
end
return { removed, length - removed, slowest, #groups }
