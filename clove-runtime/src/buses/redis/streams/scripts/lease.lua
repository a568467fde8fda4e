-- Renews or releases entries, but only those that are still this consumer's.
-- KEYS: stream. ARGV: group, consumer, then pairs of an id and 'renew' or the delivery count to
-- release it with. Returns how many had been deleted.
local key, group, consumer, deleted = KEYS[1], ARGV[1], ARGV[2], 0
for i = 3, #ARGV, 2 do
  local id = ARGV[i]
  local pending = redis.pcall('XPENDING', key, group, id, id, 1, consumer)
  if pending.err then
    -- A group that is gone holds no leases.
    if string.find(pending.err, 'NOGROUP') then return deleted end
    return pending
  end
  -- A released entry has been idle since 1970, and a late renewal must leave it so.
  if pending[1] and pending[1][3] < 1e12 then
    local kept
    if ARGV[i + 1] == 'renew' then
      kept = redis.call('XCLAIM', key, group, consumer, 0, id, 'JUSTID')
    else
      kept = redis.call('XCLAIM', key, group, consumer, 0, id, 'TIME', 1, 'RETRYCOUNT', ARGV[i + 1], 'JUSTID')
    end
    deleted = deleted + 1 - #kept
  end
end
return deleted
