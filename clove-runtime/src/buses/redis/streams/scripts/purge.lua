-- Removes dead letters. ARGV: their ids.
for _, id in ipairs(ARGV) do
  local letter = find_letter(id)
  if letter then remove_letter(letter) end
end
return 0
