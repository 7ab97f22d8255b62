-- Sends a dead letter again, once, however many people ask at the same time.
local id, home, message = ARGV[1], ARGV[2], ARGV[3]
if redis.call('HDEL', key('dead'), id) == 0 then return 0 end
put(home, message)
return 1
