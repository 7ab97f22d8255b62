-- Stores and announces many results, each only if its key still holds what the caller expects.
-- It runs on the result backend, without common.lua. ARGV has three entries a key: the value, its
-- lifetime in seconds or 0, and the expected value or ''. Returns {index, actual value, ...} for the rest.
-- A first write that adds nothing lets the rest into a full Redis. Its key is one that this user may touch.
redis.call('DEL', KEYS[1] .. ':nothing')
local conflicts = {}
for i, name in ipairs(KEYS) do
  local value, seconds, expected = ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  local actual = redis.call('GET', name) or ''
  if actual == expected then
    if seconds == '0' then redis.call('SET', name, value) else redis.call('SET', name, value, 'EX', seconds) end
    redis.call('PUBLISH', name, value)
  else
    conflicts[#conflicts + 1] = i - 1
    conflicts[#conflicts + 1] = actual
  end
end
return conflicts
