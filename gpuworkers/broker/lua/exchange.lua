-- One turn of a worker: acknowledges finished messages, and moves new ones into its in-flight record.
-- Returns {size of that record, acknowledged tags that were no longer its own, milliseconds until the
-- next countdown is due or -1, a sibling's oldest message as {list, digest} or {}, {tag, message, ...},
-- the time in milliseconds if anything was fetched, {side queue's label, ...} for the first messages,
-- whether it stopped because it had enough}.
local holder, model, acks, wanted, sequence = ARGV[1], ARGV[2], cjson.decode(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local sources, bulk_list, chunk_mark, takes_chunk = cjson.decode(ARGV[6]), ARGV[7], ARGV[8], ARGV[9] == '1'
local shared_list, steals, seen_list, seen_digest = ARGV[10], ARGV[11] == '1', ARGV[12], ARGV[13]
local side_sources = cjson.decode(ARGV[14])
local SIBLINGS_SAMPLED, DUE_AT_ONCE = 16, 256

go_on_when_full()
local inflight = key('inflight', holder)
local disowned, fetched, seen, next_due, from_side, is_full = {}, {}, {}, -1, {}, false

for _, tag in ipairs(acks) do
  if redis.call('HDEL', inflight, tag) == 0 then disowned[#disowned + 1] = tag end
end

local function items_of(message)
  local after = string.match(message, '^{"lost_leases": ?%d+, ?()') or 2
  return tonumber(string.match(message, '^"share": ?%[(%d+),', after) or 1)
end

local function is_of_imap(message)
  local _, last = string.find(message, chunk_mark, 1, true)
  return last and not string.find(message, '^: ?{[^}]*"live": ?true', last + 1)
end

-- A message of `imap` is a whole batch by itself, so it is fetched alone.
local function take(list, home, most)
  local until_wanted = math.max(0, wanted - most)
  while wanted > until_wanted do
    local message = redis.call('RPOP', list)
    if not message then return end
    if list == bulk_list and is_of_imap(message) then
      wanted = 0
      if not takes_chunk or #fetched > 0 then return redis.call('RPUSH', list, message) end
    end
    fetched[#fetched + 1] = string.format('%d:%s', sequence + #fetched / 2, home)
    fetched[#fetched + 1] = message
    wanted = wanted - items_of(message)
    is_full = wanted <= 0
  end
end

local function release_due()
  local delayed = key('delayed', model)
  if redis.call('EXISTS', delayed) == 0 then return end
  local now = now_ms()
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', delayed, '-inf', now, 'LIMIT', 0, DUE_AT_ONCE)) do
    local split = string.find(entry, '\n', 1, true)
    redis.call('LPUSH', string.sub(entry, 1, split - 1), string.sub(entry, split + 1))
    redis.call('ZREM', delayed, entry)
  end
  local first = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')
  if first[2] then next_due = math.max(0, first[2] - now) end
end

-- A message is taken from a sibling only when it was there at the last look too. Otherwise a slow idle
-- card would snatch what the router gave to a fast idle one.
local function steal()
  local oldest = seen_list ~= '' and redis.call('LINDEX', seen_list, -1)
  if oldest and redis.sha1hex(oldest) == seen_digest then return take(seen_list, shared_list, wanted) end
  for _, sibling in ipairs(redis.call('SRANDMEMBER', key('siblings', model), SIBLINGS_SAMPLED)) do
    for _, suffix in ipairs(PRIORITY_SUFFIXES) do
      oldest = redis.call('LINDEX', PREFIX .. sibling .. suffix, -1)
      if oldest then
        seen = {PREFIX .. sibling .. suffix, redis.sha1hex(oldest)}
        return
      end
    end
  end
end

-- Without a lease nobody would return what is fetched.
if wanted > 0 and redis.call('ZSCORE', key('leases'), holder) then
  release_due()
  for _, side in ipairs(side_sources) do
    if wanted > 0 then take(side[1], side[2], math.min(side[3], wanted)) end
    while #from_side < #fetched / 2 do from_side[#from_side + 1] = side[4] end
  end
  for _, source in ipairs(sources) do
    if wanted <= 0 then break end
    take(source[1], source[2], wanted)
  end
  if steals and #fetched == 0 then steal() end
  for i = 1, #fetched, 1000 do redis.call('HSET', inflight, unpack(fetched, i, math.min(i + 999, #fetched))) end
end

return {redis.call('HLEN', inflight), disowned, next_due, seen, fetched, #fetched > 0 and now_ms() or 0, from_side,
  is_full and 1 or 0}
