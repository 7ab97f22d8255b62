-- Delivers replies to the streams that are still open. They last as long as their stream does.
-- ARGV is the least lifetime in seconds, then a stream and its reply in turn.
-- Returns each reply's lifetime, or 0 if its stream is closed.
local least_seconds, lifetimes = tonumber(ARGV[1]), {}
go_on_when_full()
for i = 2, #ARGV, 2 do
  local stream, seconds = ARGV[i], 0
  local left = redis.call('TTL', key('stream', stream))
  if left ~= -2 then
    seconds = math.max(left, least_seconds)
    redis.call('RPUSH', key('replies', stream), ARGV[i + 1])
    redis.call('EXPIRE', key('replies', stream), seconds)
  end
  lifetimes[#lifetimes + 1] = seconds
end
return lifetimes
