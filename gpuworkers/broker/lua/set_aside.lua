-- Moves in-flight messages to the back of side queues.
-- After the holder and model come groups: tag, side queue, whether it was announced.
local inflight, model = key('inflight', ARGV[1]), ARGV[2]
local UNTIL_RENEWED_MS = 2000

go_on_when_full()
for i = 3, #ARGV, 3 do
  local message, side = redis.call('HGET', inflight, ARGV[i]), ARGV[i + 1]
  if message then
    put(PREFIX .. side, ARGV[i + 2] == '1' and announced(message) or message)
    redis.call('ZADD', key('card_queues'), 'GT', now_ms() + UNTIL_RENEWED_MS, side_queue_entry(model, side))
    redis.call('SADD', key('queues', model), side)
    redis.call('HDEL', inflight, ARGV[i])
  end
end
