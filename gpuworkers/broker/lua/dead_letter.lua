-- Turns an in-flight message into a dead letter.
local holder, tag, id, letter = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
if redis.call('HDEL', key('inflight', holder), tag) == 1 then
  redis.call('HSET', key('dead'), id, letter)
end
