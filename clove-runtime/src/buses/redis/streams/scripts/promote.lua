-- Moves due retries to the retry stream. Returns the ms until the next is due, or nil.
-- KEYS: delayed, retry.
local function fields_of(member)
  local ok, fields = pcall(cjson.decode, member)
  ok = ok and type(fields) == 'table' and #fields > 0 and #fields % 2 == 0 and #fields < 7000
  for i = 1, ok and #fields or 0 do ok = ok and type(fields[i]) == 'string' end
  -- With no body field it is dead-lettered, whole, and stops nothing.
  return ok and fields or { 'unreadable-delayed-member', member }
end

local time = redis.call('TIME')
local now, bytes = time[1] * 1000 + math.floor(time[2] / 1000), 0
for _ = 1, 256 do
  local first = redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')
  if not first[1] then return false end
  local wait = (tonumber(first[2]) or 0) - now
  if wait > 0 then return math.ceil(math.min(wait, 3600000)) end
  redis.call('XADD', KEYS[2], '*', unpack(fields_of(first[1])))
  redis.call('ZREMRANGEBYRANK', KEYS[1], 0, 0)
  bytes = bytes + #first[1]
  if bytes > 4194304 then break end
end
return 0
