-- Whether the entry id `a` comes before `b`. As text, since Lua's numbers cannot hold 64 bits.
local function precedes(a, b)
  local a_ms, a_seq = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_seq = string.match(b, '(%d+)-(%d+)')
  if a_ms == b_ms then a_ms, b_ms = a_seq, b_seq end
  return #a_ms < #b_ms or (#a_ms == #b_ms and a_ms < b_ms)
end

-- Nil if the stream has no such group, or does not exist.
local function find_group(key, name)
  for _, group in ipairs(redis.call('EXISTS', key) == 1 and redis.call('XINFO', 'GROUPS', key) or {}) do
    if group[2] == name then return { pending = group[6], delivered = group[8], lag = group[12] } end
  end
end

-- The bytes of an entry's fields.
local function size_of(entry)
  local bytes = 0
  for _, value in ipairs(entry[2]) do bytes = bytes + #value end
  return bytes
end

