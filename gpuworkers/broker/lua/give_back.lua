-- Returns in-flight messages to the front of their queue, or to wait out a delay. After the holder and model
-- come groups: tag, delay in ms, whether it was announced, n, and n messages that replace the original.
local inflight, model = key('inflight', ARGV[1]), ARGV[2]

go_on_when_full()
local i = 3
while i <= #ARGV do
  local tag, delay, is_announced, count = ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2] == '1', tonumber(ARGV[i + 3])
  local original = redis.call('HGET', inflight, tag)
  if original then
    for _, message in ipairs(count == 0 and {original} or {unpack(ARGV, i + 4, i + 3 + count)}) do
      if is_announced then message = announced(message) end
      if delay > 0 then
        redis.call('ZADD', key('delayed', model), now_ms() + delay, home_of(tag) .. '\n' .. message)
        tell_idle_workers(model)
      else
        put(home_of(tag), message, true)
      end
    end
    redis.call('HDEL', inflight, tag)
  end
  i = i + 4 + count
end
