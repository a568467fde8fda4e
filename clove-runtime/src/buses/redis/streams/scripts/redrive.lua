-- Moves a dead letter to its subscription's retry stream, unless someone else just did.
-- KEYS[3]: retry. ARGV: the letter's id, then the fields.
local letter = find_letter(ARGV[1])
if not letter then return 0 end
redis.call('XADD', KEYS[3], '*', unpack(ARGV, 2))
remove_letter(letter)
return 1
