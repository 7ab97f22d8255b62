-- Hands on the work of a holder that is known to be dead, without waiting for its lease to run out.
local holder, model, shared = ARGV[1], ARGV[2], ARGV[3]
go_on_when_full()
if not redis.call('ZSCORE', key('leases'), holder) then return 0 end
local capacity = redis.call('HGET', key('routes', model), holder)
if capacity then drain(cjson.decode(capacity)[1], shared) end
reap(holder)
return 1
