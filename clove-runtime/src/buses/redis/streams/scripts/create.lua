-- KEYS: channel, mark.
create_stream(KEYS[1], KEYS[2])
return 0
