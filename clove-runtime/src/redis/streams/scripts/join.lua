-- Creates the group on both streams, where it is missing. Returns 1 if the channel's was.
-- KEYS: channel, retry. ARGV: group, position, an id known to have been in the channel (or '').
local function has_group(key)
  if redis.call('EXISTS', key) == 0 then return false end
  for _, group in ipairs(redis.call('XINFO', 'GROUPS', key)) do
    if group[2] == ARGV[1] then return true end
  end
  return false
end

if not has_group(KEYS[2]) then redis.call('XGROUP', 'CREATE', KEYS[2], ARGV[1], '0', 'MKSTREAM') end
if has_group(KEYS[1]) then return 0 end

local position = ARGV[2]
-- Without that entry this may be a new stream, whose ids need not follow the old one's.
if ARGV[3] ~= '' and #redis.call('XRANGE', KEYS[1], ARGV[3], ARGV[3]) == 0 then position = '0' end
redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], position, 'MKSTREAM')
return 1
