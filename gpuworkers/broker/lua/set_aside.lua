-- Moves in-flight messages to the back of side queues. After the holder and model come pairs: tag, side queue.
local inflight, model = key('inflight', ARGV[1]), ARGV[2]
local UNTIL_RENEWED_MS = 2000

go_on_when_full()
for i = 3, #ARGV, 2 do
  local message = redis.call('HGET', inflight, ARGV[i])
  if message then
    redis.call('LPUSH', PREFIX .. ARGV[i + 1], message)
    keep_side_queue(model, ARGV[i + 1], now_ms() + UNTIL_RENEWED_MS)
    redis.call('HDEL', inflight, ARGV[i])
  end
end
