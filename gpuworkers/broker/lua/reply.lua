-- Delivers results to an `imap`, if it is still open. They last as long as it does.
-- Returns that time in seconds, or 0 if it is closed.
local stream, reply, least_seconds = ARGV[1], ARGV[2], tonumber(ARGV[3])
go_on_when_full()
local left = redis.call('TTL', key('stream', stream))
if left == -2 then return 0 end
local seconds = math.max(left, least_seconds)
redis.call('RPUSH', key('replies', stream), reply)
redis.call('EXPIRE', key('replies', stream), seconds)
return seconds
