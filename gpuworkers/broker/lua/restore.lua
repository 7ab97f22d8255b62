-- Writes a worker's in-flight record again. After the holder come pairs: tag, message.
go_on_when_full()
for i = 2, #ARGV, 2 do redis.call('HSET', key('inflight', ARGV[1]), ARGV[i], ARGV[i + 1]) end
