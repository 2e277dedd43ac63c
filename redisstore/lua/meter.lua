-- The part of decide.lua that indexes the meters that were created, or whose quota changed.
-- It precedes the writes of the counters, so that if it fails no meter is marked as indexed.
--
-- ARGV[2] is a COUNTER_INDEX, which is that of the last counter, and a METER_LABEL for each
-- meter. The key of the nth label's index is the nth after the counters.
--
-- An index is a hash. A field is a client key's hash, and its value is a METER_NAME followed
-- by a METER_RECORD for each of that key's periods.

local labels = ARGV[2]
local indexKeyIndex, labelOffset = unpackFrom(COUNTER_INDEX, labels)
if isFull == nil then tryFirstWrite('SETRANGE', keys[1], '0', '') end -- changes nothing
while labelOffset <= #labels do
  local index, field, period, nextEnd, name
  index, field, period, nextEnd, name, labelOffset = unpackFrom(METER_LABEL, labels, labelOffset)
  indexKeyIndex = indexKeyIndex + 1
  if unindexedMeters[index] and values[index] then
    local key = keys[indexKeyIndex]
    local _, _, _, quotaCode, ttlExpiry = unpackFrom(STATE, values[index])
    local stored = redis.pcall('HGET', key, field)
    if type(stored) == 'table' then
      if not string.find(stored.err, 'WRONGTYPE', 1, true) then error(stored) end
      call('DEL', key)
      stored, corruptCount = false, corruptCount + 1
    end
    local entry = pack(METER_NAME, #name, name)
    for start = #entry + 1, #(stored or '') - METER_RECORD_SIZE + 1, METER_RECORD_SIZE do
      local record = string.sub(stored, start, start + METER_RECORD_SIZE - 1)
      if string.sub(record, 1, #period) ~= period then entry = entry .. record end
    end
    call('HSET', key, field, entry .. pack(METER_RECORD, period, nextEnd, quotaCode - QUOTA_CODE_OFFSET))
    local ttl = ttlExpiry - (expiryBase == 0 and now or expiryBase)
    if call('PTTL', key) * 1000 < ttl then call('PEXPIRE', key, formatExpiry(ttl)) end
  end
end
