-- What a parked worker needs to know of its model. Samples keep the cost the same for any number of workers.
-- Returns {workers, replicas}, and if anything waits also {calls that no card has taken, calls in the sampled
-- card queues, the messages of both, replicas that take work, {capacity, ...} of the sample, the record of one}.
local model, queues, sample = ARGV[1], cjson.decode(ARGV[2]), ARGV[3]

local function count(kind) return redis.call('HLEN', key(kind, model)) end

local routes = redis.call('HRANDFIELD', key('routes', model), sample, 'WITHVALUES')
local capacities, card_lists, anywhere = {}, {}, {key('delayed', model)}
for i = 2, #routes, 2 do
  capacities[i / 2] = routes[i]
  card_lists[PREFIX .. cjson.decode(routes[i])[1]] = true
end
for list in pairs(card_lists) do anywhere[#anywhere + 1] = list end
for _, queue in ipairs(queues) do
  for _, list in ipairs(lists_of(queue)) do anywhere[#anywhere + 1] = list end
end
if redis.call('EXISTS', unpack(anywhere)) == 0 then return {count('members'), count('replicas')} end

local overflow = redis.call('ZCOUNT', key('delayed', model), '-inf', now_ms())
local routed, messages = 0, overflow
for _, queue in ipairs(queues) do
  local calls, _, its_messages = count_queue(queue)
  overflow, messages = overflow + calls, messages + its_messages
end
for list in pairs(card_lists) do
  local calls, _, its_messages = count_list(list)
  routed, messages = routed + calls, messages + its_messages
end
local record = messages > 0 and routes[1] and redis.call('HGET', key('holders'), routes[1]) or ''

return {count('members'), count('replicas'), overflow, routed, messages, count('routes'), capacities, record}
