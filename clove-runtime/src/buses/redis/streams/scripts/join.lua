-- Creates the group on each stream, where it is missing. The first group of a channel that Clove
-- created starts before whatever nobody has read, and its siblings' groups are created with it.
-- KEYS: channel, retry, quarantine, mark. ARGV: group, position, an id known to have been in the channel
-- (or '' for a subscription that is starting), then the siblings.
-- Returns how many entries the channel's group skips, or nil if it existed.
local channel, mark = KEYS[1], KEYS[4]
local group, position, known = ARGV[1], ARGV[2], ARGV[3]

local function has_entry(id)
  return #redis.call('XRANGE', channel, id, id) > 0
end

for _, key in ipairs({ KEYS[2], KEYS[3] }) do
  if not find_group(key, group) then redis.call('XGROUP', 'CREATE', key, group, '0', 'MKSTREAM') end
end
if find_group(channel, group) then return false end
create_stream(channel, mark)

-- Without that entry this may be a new stream, whose ids need not follow the old one's.
local is_new_stream = known ~= '' and not has_entry(known)
if is_new_stream then position = '0' end

local last_read = redis.call('ZRANGE', mark, 0, 0)[1]
if last_read and #redis.call('XINFO', 'GROUPS', channel) == 0 and (known == '' or is_new_stream) then
  if position == '$' then position = has_entry(last_read) and last_read or '0' end
  for i = 4, #ARGV do
    if not find_group(channel, ARGV[i]) then redis.call('XGROUP', 'CREATE', channel, ARGV[i], position) end
  end
end
redis.call('XGROUP', 'CREATE', channel, group, position)
return position == '$' and redis.call('XLEN', channel) or 0
