-- Decides a batch of check groups in order. Each group is charged atomically.
--
-- The state transitions mirror those of internal/limiter/algorithm, which documents
-- them. A state is four numbers: at, expires, used and extra. A fifth, ttlExpiry, is
-- the time at which its key expires. Times are in microseconds, and every number is an
-- integer below 2^53, so doubles are exact.
--
-- KEYS     the batch's counters, the indexes of its meters, and the minima keys of its
--          refundable buckets
-- ARGV[1]  a REQUEST_HEADER, a COUNTER_INDEX for each minima key, and then runs of groups
--          that differ only in their keys.
--          A run is a RUN, which ends with the first CHECK of its first group, and that
--          group's other CHECKs. A FORCE or RENEW check is followed by a REFUND.
-- ARGV[2]  if the batch writes meters, their labels; see meter.lua
--
-- The reply is a REPLY_HEADER, followed by each group's rounds. A group represents one
-- or more identical decisions, and a round is the result that consecutive ones share.
-- It holds the flags and the resulting STATE of each check, in reverse order, and, if
-- the group has several decisions, the DECISION_COUNT of the round.
--
-- script.go expands the include comments and substitutes the upper-case names. Some of
-- those are conditions, such as IS_BUCKET or HAS_LOGS, which it replaces with true or
-- false if that holds for the whole batch.
--
-- This Lua is interpreted, and a function call costs as much as several additions, so
-- the transitions are inlined. Closures, upvalues and tables are minimized: each is an
-- allocation, which is measurable in a small batch, and Redis runs the garbage collector
-- every 50 calls, which is often enough to determine the p99.

local call, pack, unpackFrom = redis.call, struct.pack, struct.unpack
local keys, request = KEYS, ARGV[1]
local now, minimaKeyCount, offset = unpackFrom(REQUEST_HEADER, request)

-- Expiries are sent to Redis in milliseconds since expiryBase.
local expiryBase, corruptCount = 0, 0
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
else
  expiryBase = now - MAX_CLOCK_SKEW
end

-- Arithmetic ------------------------------------------------------------------

-- mulDiv returns a*b/c and its remainder, for operands up to MAX_OPERAND.
local function mulDiv(a, b, c)
  local product = a * b
  if product <= MAX_OPERAND then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  -- Long multiplication, reduced modulo c at every step.
  if a > b then a, b = b, a end
  local quotient, remainder, stepRemainder = 0, 0, b % c
  local stepQuotient = (b - stepRemainder) / c
  while a > 0 do
    if a % 2 == 1 then
      a, quotient, remainder = a - 1, quotient + stepQuotient, remainder + stepRemainder
      if remainder >= c then quotient, remainder = quotient + 1, remainder - c end
    end
    a, stepQuotient, stepRemainder = a / 2, stepQuotient * 2, stepRemainder * 2
    if stepRemainder >= c then stepQuotient, stepRemainder = stepQuotient + 1, stepRemainder - c end
  end
  return quotient, remainder
end

-- formatExpiry rounds up to milliseconds. It formats the number itself, because Lua's
-- conversion keeps 14 digits and that of some Redis versions uses an exponent.
local function formatExpiry(microseconds) return string.format('%d', (microseconds + -microseconds % 1000) / 1000) end

-- Memory ----------------------------------------------------------------------
--
-- A Redis that is out of memory rejects a command that may allocate, but only if it is
-- the script's first write. That write therefore determines isFull, and the script then
-- updates existing keys and creates none. A caller must not write before this script.

local isFull -- nil until the first write

-- tryFirstWrite runs a command that may allocate, and reports whether it succeeded.
local function tryFirstWrite(...)
  local result = redis.pcall(...)
  local err = type(result) == 'table' and result.err
  isFull = err and string.find(err, 'OOM ', 1, true) ~= nil or false
  -- This changes nothing, but counts as a write whatever the key's type.
  if isFull then redis.pcall('LTRIM', KEYS[1], '0', '-1') end
  return not err
end

-- Strings: buckets, windows and counters --------------------------------------

-- The indexes of meters are hashes, so they are omitted unless minima keys follow them.
local valueCount = HAS_METERS and minimaKeyCount == 0 and unpackFrom(COUNTER_INDEX, ARGV[2]) or #keys
local values = redis.pcall('MGET', unpack(keys, 1, valueCount)) -- false for a key of another type
if values.err then
  -- A key of a migrating slot has expired since Redis accepted the call. The message
  -- depends on the version, and on whether this server is the source or the target.
  local expired = string.find(values.err, 'non local key') or string.find(values.err, 'rehashing')
  return expired and redis.error_reply('TRYAGAIN a key expired during a slot migration') or values
end
-- For each changed value, by key index: the new ttlExpiry, or 0 if the current TTL
-- suffices. SETRANGE costs Redis a fraction of a SET with a new TTL.
local pendingWrites = { false }

-- Optional parts ---------------------------------------------------------------

local minima
if USES_MINIMA then
  -- include minima.lua
end

local readLog, chargeLog, refundLog, pendingDeletes
if HAS_LOGS then
  -- include log.lua
end

local unindexedMeters -- a set of key indexes, or nil if it is empty

-- Decisions -------------------------------------------------------------------

local reply, replyLength = { '', '', '' }, 1

-- decideCheck decides a check other than the first of its group. The parameters from
-- nextKeyDelta on are the results of unpacking a CHECK.
local decideCheck
if HAS_MULTIPLE_CHECKS then
  function decideCheck(index, allowedCount, creation, nextKeyDelta, mode, kind, cost,
                       capacity, period, rate, resolution, windowOffset, maxDelay, offset)
    -- include check.lua
    return allowedCount, offset
  end
end

while offset <= #request do
  local decisionCount, firstIndex, lastIndex, stride, nextKeyDelta, mode, kind, cost,
    capacity, period, rate, resolution, windowOffset, maxDelay, checkEnd = unpackFrom(RUN, request, offset)
  for index = firstIndex, lastIndex, stride do
    local pendingCount = decisionCount
    repeat
      local allowedCount, creation = pendingCount
      offset = checkEnd
      -- include check.lua
      if decisionCount == 1 then break end
      local roundCount = allowedCount > 0 and allowedCount or pendingCount
      pendingCount, replyLength = pendingCount - roundCount, replyLength + 1
      reply[replyLength] = pack(DECISION_COUNT, roundCount)
    until pendingCount == 0
  end
end

if HAS_METERS and unindexedMeters then
  -- include meter.lua
end

for index = 1, valueCount do
  local ttlExpiry, value = pendingWrites[index], values[index]
  if not ttlExpiry then -- unchanged
  elseif not value then
    call('DEL', keys[index])
  elseif ttlExpiry == 0 then
    if isFull ~= nil or not tryFirstWrite('SETRANGE', keys[index], '0', value) then call('SETRANGE', keys[index], '0', value) end
  else
    local expiryOption, expiry = expiryBase == 0 and 'PXAT' or 'PX', formatExpiry(ttlExpiry - expiryBase)
    if isFull ~= nil or not tryFirstWrite('SET', keys[index], value, expiryOption, expiry) then
      call('SET', keys[index], value, expiryOption, expiry)
    end
  end
end
if HAS_LOGS then
  for key in pairs(pendingDeletes) do call('DEL', key) end
end
reply[1] = pack(REPLY_HEADER, now, corruptCount)
return table.concat(reply)
