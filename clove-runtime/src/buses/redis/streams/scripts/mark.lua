-- Creates an empty stream, unless it exists, and marks it as Clove's. The mark's one member is the
-- newest id that a subscription is known to have read.
local function create_stream(stream, mark)
  if redis.call('EXISTS', stream) == 1 then return end
  -- Only a group can make a stream without an entry.
  redis.call('XGROUP', 'CREATE', stream, 'clove', '0', 'MKSTREAM')
  redis.call('XGROUP', 'DESTROY', stream, 'clove')
  redis.call('ZREMRANGEBYRANK', mark, 0, -1)
  redis.call('ZADD', mark, 0, '0-0')
end

