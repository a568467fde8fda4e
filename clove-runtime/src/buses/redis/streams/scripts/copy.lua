-- Writes a copy of an entry, then acks the original. Lua stops at an error and undoes nothing,
-- so the ack comes last. Returns 0 if the copy is not this consumer's to write.
-- KEYS: the original's stream, the target. ARGV: group, consumer, id, whether the original is a copy,
-- whether an earlier call may have done this already, 'add' or 'check' or a delay in ms, when the delay
-- began ('' for now), then the fields.
local source, group, id, action = KEYS[1], ARGV[1], ARGV[3], ARGV[6]
local is_copy, may_repeat = ARGV[4] == '1', ARGV[5] == '1'

-- If the group is gone this fails, and the message stays held until the group is made again before it.
local pending = redis.call('XPENDING', source, group, id, id, 1)[1]
if pending then
  if pending[2] ~= ARGV[2] then return 0 end
elseif may_repeat or #redis.call('XRANGE', source, id, id) > 0 then
  -- Settled already, or about to be read again by a new group. Otherwise the original was deleted,
  -- and this copy is all that is left of it.
  return 0
end

if action == 'check' then
  return 1
elseif action == 'add' then
  redis.call('XADD', KEYS[2], '*', unpack(ARGV, 8))
else
  local time = redis.call('TIME')
  local now = time[1] * 1000 + math.ceil(time[2] / 1000)
  local due = math.min(tonumber(ARGV[7]) or now, now) + action
  -- cjson passes bytes through, so a body that is not UTF-8 comes back whole.
  redis.call('ZADD', KEYS[2], string.format('%.0f', due), cjson.encode({ unpack(ARGV, 8) }))
end
redis.call('XACK', source, group, id)
if is_copy then redis.call('XDEL', source, id) end
return 1
