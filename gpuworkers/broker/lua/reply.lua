-- Delivers replies to the streams that are still open. They last as long as their stream does.
-- It runs alone, without common.lua. KEYS is each reply's stream and its list, in turn. ARGV is the least
-- lifetime in seconds, then the replies. Returns each one's lifetime, or 0 if its stream is closed.
local least_seconds, lifetimes = tonumber(ARGV[1]), {}
redis.call('DEL', KEYS[1] .. ':nothing') -- A first write that adds nothing lets the rest into a full Redis.
for i = 1, #ARGV - 1 do
  local left, replies = redis.call('TTL', KEYS[2 * i - 1]), KEYS[2 * i]
  lifetimes[i] = left == -2 and 0 or math.max(left, least_seconds)
  if left ~= -2 then
    redis.call('RPUSH', replies, ARGV[i + 1])
    redis.call('EXPIRE', replies, lifetimes[i])
  end
end
return lifetimes
