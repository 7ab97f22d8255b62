-- Adds entries to the streams of generator tasks. After the seconds that a stream is to last, ARGV has
-- task id, run, index and text for each entry. Index 0 begins a run, and removes the entries of any other.
-- Any later entry is added only straight after its predecessor. So a run that has been replaced adds
-- nothing, and it is safe to repeat this script.
-- A run that has not ended lasts for an hour at least, so that a rerun learns how far it had got.
local seconds, lifetimes = tonumber(ARGV[1]), {}
go_on_when_full()

for at = 2, #ARGV, 4 do
  local stream, run, index = key('parts', ARGV[at]), ARGV[at + 1], tonumber(ARGV[at + 2])
  local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  local fields = last and last[2] or {}
  local last_run, last_index, replaced = fields[2], tonumber(fields[4] or 0), tonumber(fields[6] or 0)
  local begins = index == 0 and run ~= last_run
  if begins then
    replaced = math.max(replaced, last_index)
    redis.call('XTRIM', stream, 'MAXLEN', 0)  -- Not DEL: ids must go on rising, for readers that wait.
  end
  if begins or (run == last_run and index == last_index + 1) then
    redis.call('XADD', stream, '*', 'run', run, 'index', index, 'replaced', replaced, 'text', ARGV[at + 3])
    lifetimes[stream] = index > 0 and ARGV[at + 3] == '' and seconds or math.max(seconds, 3600)
  end
end

for stream, lifetime in pairs(lifetimes) do redis.call('EXPIRE', stream, lifetime) end
