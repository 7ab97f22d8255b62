-- Two holders exchange their slots, so that neither slot is out of the ledger for an instant.
-- Each move is {card, from, to, claim}. A slot that the ledger has lost stays lost. It is safe to repeat.
local moves, found = cjson.decode(ARGV[1]), {}
go_on_when_full()
for i, move in ipairs(moves) do
  found[i] = redis.call('HDEL', key('slots', move[1]), move[2]) == 1
end
for i, move in ipairs(moves) do
  -- With no lease, nobody would ever free the slot.
  if found[i] and redis.call('EXISTS', key('traces', move[3])) == 1 then
    enlist(move[3], key('slots', move[1]), move[4])
  end
end
