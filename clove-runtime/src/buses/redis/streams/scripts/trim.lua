-- Trims towards a length, never past what some group has yet to ack. Given a size as well, it trims
-- towards both, but only a stream that Clove created.
-- KEYS: stream, mark. ARGV: how many groups it should have, the length, and the size in bytes if any.
-- Returns the number of groups, the entries removed, those left, whether it is still over a limit, and
-- the group furthest behind.
local stream, max_len, max_bytes = KEYS[1], tonumber(ARGV[2]), tonumber(ARGV[3])
-- Redis trims whole nodes, of up to 100 entries by default.
local SLACK = 200

-- About how many of the oldest entries must go for the rest to fit in `max_bytes`.
local function excess_by_size(length)
  if not max_bytes or length == 0 then return 0 end
  -- Enough samples to measure every node of a stream that is near the limit.
  local bytes = redis.pcall('MEMORY', 'USAGE', stream, 'SAMPLES', 40000)
  if type(bytes) ~= 'number' then
    bytes = length * size_of(redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1])
  end
  if bytes <= max_bytes then return 0 end
  local oldest = size_of(redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1])
  return math.ceil((bytes - max_bytes) / math.max(oldest, bytes / length))
end

local length = redis.call('XLEN', stream)
local groups = length > 0 and redis.call('XINFO', 'GROUPS', stream) or {}
local untouched = { #groups, 0, length, 0, false }
if #groups < tonumber(ARGV[1]) then return untouched end
if max_bytes and redis.call('EXISTS', KEYS[2]) == 0 then return untouched end
local too_large = excess_by_size(length)
local excess = math.min(math.max(length - max_len, too_large), 100000)
if excess <= 0 then return untouched end

local floor, slowest = false, false
for _, group in ipairs(groups) do
  local needed, oldest = group[8], redis.call('XPENDING', stream, group[2])[2]
  -- A group that was rewound has pending entries after its position.
  if oldest and precedes(oldest, needed) then needed = oldest end
  if not floor or precedes(needed, floor) then floor, slowest = needed, group[2] end
end

local function trim(most)
  if floor then return redis.call('XTRIM', stream, 'MINID', '~', floor, 'LIMIT', most) end
  return redis.call('XTRIM', stream, 'MAXLEN', '~', 0, 'LIMIT', most)
end

local removed = trim(excess)
-- A node of many small entries may stand before the large ones.
while removed == 0 and too_large > 0 and excess < SLACK do
  excess = excess * 2
  removed = trim(excess)
end
length = length - removed
local is_over = length > max_len + SLACK or (too_large > 0 and (removed == 0 or excess_by_size(length) > 0))
return { #groups, removed, length, is_over and 1 or 0, slowest }
