-- One turn of a worker: acknowledges finished messages, and moves new ones into its in-flight record.
-- Returns {size of that record, acknowledged tags that were no longer its own, milliseconds until the
-- next countdown is due or -1, a sibling's oldest message as {list, digest} or {}, {tag, message, ...},
-- the time in milliseconds if anything was fetched, whether it stopped because it had enough,
-- the siblings that it looked at if it found nothing anywhere, whether the model has revokes, whether it met a lane
-- with groups}. Of those it takes only the group of `variant`.
-- After thirteen arguments come: how much may be taken from each side queue; the lists to take from, in order; and
-- the `turns` of each. They are plain arguments, which cost Redis far less than JSON.
local holder, model, acks, wanted, sequence = ARGV[1], ARGV[2], cjson.decode(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local takes_whole_batch, shared_list, steals = ARGV[6] == '1', ARGV[7], ARGV[8] == '1'
local variant, drops_left = ARGV[12], 256

redis.call('DEL', key('bell', holder))  -- As a first write that adds nothing, it also lets the rest into a full Redis.
local inflight = key('inflight', holder)
local disowned, fetched, seen, next_due, is_full, quiet_siblings = {}, {}, {}, -1, false, false
local has_revokes, has_withdrawn, met_groups = false, false, false

for _, tag in ipairs(acks) do
  if redis.call('HDEL', inflight, tag) == 0 then disowned[#disowned + 1] = tag end
end

-- Takes a lane's oldest message, and returns whether there was one. One that is a whole batch is fetched alone.
local function take_one(list, lane, home)
  local source = lane_list(list, has_groups(lane) and variant .. lane or lane)
  local message = (not has_groups(lane) or has_turn(list, variant .. lane)) and redis.call('RPOP', source)
  if not message then return false end
  if has_withdrawn and is_frame(message) and redis.call('DEL', key('cancelled', address_of(message))) == 1 then
    removed(list, lane, message)
    drops_left = drops_left - 1
    if drops_left == 0 then wanted = 0 end
    return true
  end
  local items, _, is_bulk, is_whole_batch, priority = share_of(message)
  if is_whole_batch then
    wanted = 0
    if not takes_whole_batch or #fetched > 0 then
      redis.call('RPUSH', source, message)
      return false
    end
  end
  if lane ~= '' or items > 1 or is_bulk then removed(list, lane, message) end
  fetched[#fetched + 1] = string.format('%d:%s', sequence + #fetched / 2, (list_for(home, priority)))
  fetched[#fetched + 1] = message
  wanted = wanted - items
  is_full = wanted <= 0
  return true
end

-- Takes from the lanes up to one band. If it stopped at a later band, it returns that.
local function take_in_turns(list, home, until_wanted, last_band)
  local turns = key('turns', list)
  if redis.call('EXISTS', turns) == 0 then return end
  if redis.call('EXISTS', tokens_of(list)) == 0 then return finish_purge(tokens_of(list)) end
  local ordinary = redis.call('LINDEX', list, -1)
  if ordinary then join(list, '', (share_of(ordinary))) end
  -- Where too many lanes have only other variants, the last one that had this variant fills the batch.
  local passed, giver = 0, nil
  while wanted > until_wanted and passed <= LANES_SURVEYED do
    local place = passed < LANES_SURVEYED and passed or giver and redis.call('ZRANK', turns, giver)
    if not place then return end
    local lane, score = unpack(redis.call('ZRANGE', turns, place, place, 'WITHSCORES'))
    if not lane then return end
    if band_of(lane) > last_band then return band_of(lane) end
    met_groups = met_groups or has_groups(lane)
    local took = take_one(list, lane, home)
    local following = redis.call('LINDEX', oldest_list(list, lane), -1)
    if not following then
      leave(list, lane)
    elseif took then
      redis.call('ZADD', turns, score + share_of(following), lane)
      if has_groups(lane) then giver = lane end
    else
      passed = passed + 1  -- It has other variants, and keeps its turn.
    end
  end
end

-- With no `last_band`, it leaves the lanes alone.
local function take(list, home, most, last_band)
  local until_wanted = math.max(0, wanted - most)
  local next_band = last_band and take_in_turns(list, home, until_wanted, last_band)
  while wanted > until_wanted and take_one(list, '', home) do end
  return next_band
end

local function release_due()
  local DUE_AT_ONCE = 256
  local delayed, now = key('delayed', model), now_ms()
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', delayed, '-inf', now, 'LIMIT', 0, DUE_AT_ONCE)) do
    local split = string.find(entry, '\n', 1, true)
    put(string.sub(entry, 1, split - 1), string.sub(entry, split + 1))
    redis.call('ZREM', delayed, entry)
  end
  local first = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')
  if first[2] then next_due = math.max(0, first[2] - now) end
end

-- A message is taken from a sibling only when it has waited, or was there at the last look too. Otherwise a
-- slow idle card would snatch what the router gave to a fast idle one.
local function steal()
  local SIBLINGS_SAMPLED, STEAL_AFTER_MS = 16, 100
  local seen_list, seen_digest = ARGV[9], ARGV[10]
  local oldest = seen_list ~= '' and redis.call('LINDEX', seen_list, -1)
  if oldest and redis.sha1hex(oldest) == seen_digest then return take(seen_list, shared_list, wanted) end
  local siblings, lists = redis.call('SRANDMEMBER', key('siblings', model), SIBLINGS_SAMPLED), {}
  for _, sibling in ipairs(siblings) do
    for _, suffix in ipairs(PRIORITY_SUFFIXES) do lists[#lists + 1] = PREFIX .. sibling .. suffix end
  end
  if #lists == 0 or redis.call('EXISTS', unpack(lists)) == 0 then
    quiet_siblings = siblings
    return
  end
  for _, list in ipairs(lists) do
    oldest = redis.call('LINDEX', list, -1)
    if oldest then
      local now = now_ms()
      if now - (sent_ms(oldest) or now) >= STEAL_AFTER_MS then return take(list, shared_list, wanted) end
      seen = {list, redis.sha1hex(oldest)}
      return
    end
  end
end

local function fetch()
  local has_card, sides = ARGV[11] == '1', tonumber(ARGV[13])
  local lists_at = 14 + sides
  local turns_at = lists_at + (#ARGV + 1 - lists_at) / 2
  -- Most fetches meet no countdown, revoke, withdrawn call or lane, and find one list with messages. Two commands tell.
  local revoked, withdrawn, unvisited = key('revoked', model), key('withdrawn', model), 0
  local has_rarities = redis.call(
    'EXISTS', key('delayed', model), revoked, withdrawn, key('purged'), unpack(ARGV, turns_at)
  ) > 0
  if has_rarities then
    release_due()
    has_revokes, has_withdrawn = redis.call('EXISTS', revoked) == 1, redis.call('EXISTS', withdrawn) == 1
    delete_purged()
  end
  if lists_at > #ARGV then return end
  if has_rarities then unvisited = redis.call('EXISTS', unpack(ARGV, turns_at)) end
  local has_lanes = unvisited > 0
  unvisited = unvisited + redis.call('EXISTS', unpack(ARGV, lists_at, turns_at - 1))
  if unvisited == 0 then return end

  local next_bands = {}
  local function visit(place, home, most, last_band)
    if wanted <= 0 or unvisited <= 0 then return end
    local before = #fetched
    local next_band = take(ARGV[place], home, most, has_lanes and last_band)
    if next_band then next_bands[place] = next_band elseif #fetched > before then unvisited = unvisited - 1 end
  end
  for i = 0, sides - 1 do
    visit(lists_at + i, string.match(ARGV[lists_at + i], '^(.*)@'), tonumber(ARGV[14 + i]), LOWEST_PRIORITY)
  end
  -- The queues' lists for one of kombu's priorities come together, and then the later bands of those lists.
  local queues = (turns_at - lists_at - sides) / #PRIORITY_SUFFIXES
  for step, suffix in ipairs(PRIORITY_SUFFIXES) do
    local first = lists_at + sides + (step - 1) * queues
    for band = 0, has_lanes and LOWEST_PRIORITY or 0 do
      for place = first, first + queues - 1 do
        local home = has_card and place == first and shared_list .. suffix or ARGV[place]
        if band == 0 or next_bands[place] == band then visit(place, home, wanted, band) end
      end
    end
    if wanted <= 0 or unvisited <= 0 then return end
  end
end

-- Without a lease nobody would return what is fetched.
if wanted > 0 and redis.call('ZSCORE', key('leases'), holder) then
  fetch()
  if steals and #fetched == 0 and wanted > 0 then steal() end
  local FIELDS_AT_ONCE = 1000
  for i = 1, #fetched, FIELDS_AT_ONCE do
    redis.call('HSET', inflight, unpack(fetched, i, math.min(i + FIELDS_AT_ONCE - 1, #fetched)))
  end
end

return {
  redis.call('HLEN', inflight), disowned, next_due, seen, fetched, #fetched > 0 and now_ms() or 0,
  is_full and 1 or 0, quiet_siblings, has_revokes and 1 or 0, met_groups and 1 or 0,
}
