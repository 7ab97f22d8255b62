-- Reads a chord's parts, claim, size and additions, on the result backend. ARGV has the command that counts the parts.
-- Behind Sentinel a script's reply is confirmed, so it cannot come from a master that was replaced before a claim.
return {redis.call(ARGV[1], KEYS[1]), unpack(redis.call('MGET', KEYS[2], KEYS[3], KEYS[4]))}
