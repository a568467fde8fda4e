-- The dead letters and their tally, which are KEYS[1] and KEYS[2]. The tally scores each subscription
-- with its letters and 'total' with all entries, up to the id that has the score -inf.
local dead, tally = KEYS[1], KEYS[2]

local function counted_to()
  return redis.call('ZRANGEBYSCORE', tally, '-inf', '-inf')[1] or '0-0'
end

local function owner(channel, subscription)
  return cjson.encode({ channel, subscription })
end

-- Nil for an entry that is not a dead letter.
local function owner_of(fields)
  local last = #fields
  if fields[last - 7] == 'reason' and fields[last - 5] == 'failures' and fields[last - 3] == 'channel'
    and fields[last - 1] == 'subscription' then
    return owner(fields[last - 2], fields[last])
  end
end

local function find_letter(id)
  return redis.call('XRANGE', dead, id, id)[1]
end

local function remove_letter(entry)
  redis.call('XDEL', dead, entry[1])
  if precedes(counted_to(), entry[1]) then return end
  redis.call('ZINCRBY', tally, -1, 'total')
  local name = owner_of(entry[2])
  if name then redis.call('ZINCRBY', tally, -1, name) end
end

