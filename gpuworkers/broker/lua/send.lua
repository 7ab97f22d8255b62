-- Sends a message that has a tenant or a limit, on queues.lua alone. `limit` is 0 where there is none.
-- Returns 1, or for a refusal {calls waiting, workers that take work, {capacity, ...} of a sample}.
local model, shared, queue, list, message, limit = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
local RATES_SAMPLED = 16

if limit > 0 then
  -- A full Redis refuses a script only at its first write, and only if that could add memory.
  redis.call('HINCRBY', key('totals', model), 'refusals', 0)
  local items = share_of(message)
  local waiting = redis.call('ZCOUNT', key('delayed', model), '-inf', now_ms())
  for _, each in ipairs(queues_of(model, {shared, queue})) do
    local calls, bulk = count_queue(each)
    waiting = waiting + calls - bulk
    if calls == 0 then redis.call('SREM', key('queues', model), each) end
  end
  if waiting > 0 and waiting + items > limit then
    redis.call('HINCRBY', key('totals', model), 'refusals', items)
    local sample, capacities = redis.call('HRANDFIELD', key('routes', model), RATES_SAMPLED, 'WITHVALUES'), {}
    for i = 2, #sample, 2 do capacities[i / 2] = sample[i] end
    return {waiting, redis.call('HLEN', key('routes', model)), capacities}
  end
  -- A queue that was named by hand may have no worker, so its calls hold up only sends to that queue.
  if string.sub(queue, 1, #shared + 1) == shared .. '@' then redis.call('SADD', key('queues', model), queue) end
  if redis.call('EXISTS', list) == 0 then redis.call('DEL', key('tally', list)) end
end

put(list, message)
return 1
