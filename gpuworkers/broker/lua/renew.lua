-- Renews a holder's lease and record, and reaps those whose leases have run out.
-- Returns how the lease stood ('held', 'reaped' or 'missing'), and whether its slot is asked for.
local holder, lease, pool_lease, grace_if_empty, record = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
local model, queue, shared, capacity, side_queues = ARGV[6], ARGV[7], ARGV[8], ARGV[9], {unpack(ARGV, 10)}
local SWEEP_EVERY_MS, RECENT_MS = 200, 10000

go_on_when_full()
local now = now_ms()

-- If nobody has renewed for most of a lease, the holders may be alive and it is Redis that was away.
local pulse = redis.call('GET', key('pulse'))
if not pulse then
  if tonumber(grace_if_empty) > 0 then redis.call('SET', key('grace'), 1, 'PX', grace_if_empty) end
elseif now - pulse > 0.7 * pool_lease and redis.call('EXISTS', key('leases')) == 1 then
  redis.call('SET', key('grace'), 1, 'PX', pool_lease)
end
redis.call('SET', key('pulse'), now)

local standing = 'held'
if redis.call('ZADD', key('leases'), now + lease, holder) == 1 then
  standing = redis.call('DEL', key('reaped', holder)) == 1 and 'reaped' or 'missing'
end
enlist(holder, key('holders'), record)

if model ~= '' then
  enlist(holder, key('members', model), '')
  for _, side in ipairs(side_queues) do keep_side_queue(model, side, now + lease) end
  local entry = cjson.encode({model, queue, shared})
  if capacity ~= '' then
    enlist(holder, key('routes', model), capacity)
    redis.call('SADD', key('siblings', model), queue)
    redis.call('ZADD', key('card_queues'), 'GT', now + lease, entry)
  elseif redis.call('HDEL', key('routes', model), holder) == 1 and queue ~= '' then
    redis.call('ZADD', key('card_queues'), now, entry)
    drain(queue, shared)
  end
end

if redis.call('EXISTS', key('grace')) == 0 and redis.call('SET', key('swept'), 1, 'NX', 'PX', SWEEP_EVERY_MS) then
  -- A sender with an old snapshot may still reach an abandoned queue, so each is watched for a while:
  -- at every sweep at first, and then now and again.
  local since = redis.call('SET', key('swept', 'all'), 1, 'NX', 'PX', RECENT_MS) and '-inf' or now - RECENT_MS
  local abandoned = redis.call('ZRANGEBYSCORE', key('card_queues'), since, now, 'WITHSCORES')
  for i = 1, #abandoned, 2 do
    local entry = cjson.decode(abandoned[i])
    drain(entry[2], entry[3])
    redis.call('SREM', key('siblings', entry[1]), entry[2])
    if now - abandoned[i + 1] > TOMBSTONE_MS then redis.call('ZREM', key('card_queues'), abandoned[i]) end
  end
  for _, expired in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '-inf', now)) do reap(expired) end
end

return {standing, redis.call('EXISTS', key('asked', holder))}
