-- Keeps a replica that has lost its turn from taking entries, which the next one would then skip.
-- The last key is the lock. The first argument is its holder, or '' to check nothing, and is removed.
local holder = table.remove(ARGV, 1)
if holder ~= '' and not redis.call('ZSCORE', KEYS[#KEYS], holder) then
  return redis.error_reply('LOCKLOST this replica no longer holds the lock of the subscription')
end

