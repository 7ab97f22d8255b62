-- Reads a payload. Behind Sentinel a script's reply is confirmed, so only the true master can say "none".
return redis.call('GET', key('payload', ARGV[1]))
