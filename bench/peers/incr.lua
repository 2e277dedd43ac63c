-- A minimal fixed-window counter. KEYS[1] is the counter, ARGV[1] the period in seconds.
local count = redis.call('INCR', KEYS[1])
if count == 1 then
  redis.call('EXPIRE', KEYS[1], ARGV[1])
end
return count
