-- Keeps a table of records that a fleet shares.
--
-- KEYS[1]  a hash. The field '' holds its version, and each other a record: 16
--          digits of stamp, 16 of the time in ms until which it is kept, and a value.
-- ARGV[1]  the caller's time in ms
-- ARGV[2]  a version: the one the caller has, or with ARGV[3] the new one
-- ARGV[3]  the name of a record to put; absent to read
-- ARGV[4]  the record
--
-- A put returns 1, or 0 if the record there has as high a stamp. A read returns
-- the version and, unless the caller has that one, each name and record.

local key, now, version, name, record = KEYS[1], tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]

local function stamp(r) return r and tonumber(string.sub(r, 1, 16)) or 0 end
local function life(r) return (tonumber(string.sub(r, 17, 32)) or 0) - now end

if name then
  if stamp(redis.call('HGET', key, name)) >= stamp(record) then return 0 end
  redis.call('HSET', key, '', version, name, record)
  local ttl = math.max(life(record), 1)
  if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, string.format('%.0f', ttl)) end
  return 1
end

local reply = { redis.call('HGET', key, '') or '' }
if reply[1] == version then return reply end
local fields = redis.call('HGETALL', key)
for i = 1, #fields, 2 do
  if life(fields[i + 1]) > 0 and fields[i] ~= '' then
    reply[#reply + 1], reply[#reply + 2] = fields[i], fields[i + 1]
  elseif fields[i] ~= '' then
    redis.call('HDEL', key, fields[i])
  end
end
return reply
