-- Stands before every script. keys.py lists the keys, and defines BASE, PREFIX and PRIORITY_SUFFIXES.

local TOMBSTONE_MS = 3600000

local function key(kind, of)
  return of and BASE .. kind .. ':' .. of or BASE .. kind
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- A full Redis refuses a script only at its first write, and only if that could add memory. Workers
-- must go on, since they are what empties it.
local function go_on_when_full()
  redis.call('DEL', key('nothing'))
end

local function enlist(holder, hash, value)
  redis.call('HSET', hash, holder, value)
  redis.call('SADD', key('traces', holder), hash)
end

-- Moves a card's queue to the front of the shared one, in order.
local function drain(queue, shared)
  for _, suffix in ipairs(PRIORITY_SUFFIXES) do
    while redis.call('LMOVE', PREFIX .. queue .. suffix, PREFIX .. shared .. suffix, 'LEFT', 'RIGHT') do end
  end
end

-- Until this time a side queue is left alone. After it, any holder's sweep drains it.
local function keep_side_queue(model, side, until_ms)
  redis.call('ZADD', key('card_queues'), 'GT', until_ms, cjson.encode({model, side, string.match(side, '^(.*)@')}))
end

local function home_of(tag)
  return string.match(tag, '^%d+:(.*)$')
end

-- The count is spliced into the text, since a round trip through cjson would change the message.
local function count_lost_lease(message)
  local count, rest = string.match(message, '^{"lost_leases": (%d+), ()')
  if count then
    return '{"lost_leases": ' .. (count + 1) .. ', ' .. string.sub(message, rest)
  elseif string.sub(message, 1, 2) == '{"' then
    return '{"lost_leases": 1, ' .. string.sub(message, 2)
  end
  return message
end

-- Puts a holder's in-flight messages, but for those in `keep`, back at the front, oldest foremost.
local function hand_back(holder, keep, lost)
  local inflight = key('inflight', holder)
  local tags = redis.call('HKEYS', inflight)
  local function sequence(tag) return tonumber(string.match(tag, '^%d+')) end
  table.sort(tags, function(a, b) return sequence(a) > sequence(b) end)
  for _, tag in ipairs(tags) do
    if not keep[tag] then
      local message = redis.call('HGET', inflight, tag)
      redis.call('RPUSH', home_of(tag), lost and count_lost_lease(message) or message)
      redis.call('HDEL', inflight, tag)
    end
  end
end

local function retire(holder, lost)
  hand_back(holder, {}, lost)
  for _, hash in ipairs(redis.call('SMEMBERS', key('traces', holder))) do
    redis.call('HDEL', hash, holder)
  end
  redis.call('DEL', key('traces', holder), key('asked', holder))
  redis.call('ZREM', key('leases'), holder)
end

-- Retires a holder that did not leave by itself, and leaves word in case it is alive after all.
local function reap(holder)
  retire(holder, true)
  redis.call('SET', key('reaped', holder), 1, 'PX', TOMBSTONE_MS)
end
