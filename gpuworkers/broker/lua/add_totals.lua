-- Adds a worker's latest counts to its model's totals, once, however often it is sent.
local model, holder, number = ARGV[1], ARGV[2], ARGV[3]
go_on_when_full()
if redis.call('GET', key('counted', holder)) == number then return end
redis.call('SET', key('counted', holder), number, 'PX', TOMBSTONE_MS)
for i = 4, #ARGV, 2 do
  redis.call('HINCRBYFLOAT', key('totals', model), ARGV[i], ARGV[i + 1])
end
