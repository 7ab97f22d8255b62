-- Removes a message that no worker holds, on queues.lua alone. Returns whether it was there.
local list, message = ARGV[1], ARGV[2]
local _, tenant = share_of(message)
local source = tenant_list(list, tenant)

if redis.call('LREM', source, -1, message) == 0 and redis.call('LREM', source, -1, announced(message)) == 0 then
  return 0
end
removed(list, tenant, message)
if tenant ~= '' and redis.call('EXISTS', source) == 0 then leave(list, tenant) end
return 1
