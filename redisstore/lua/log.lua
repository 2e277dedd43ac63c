-- The part of decide.lua that stores sliding logs in lists. It sets readLog, chargeLog,
-- refundLog and pendingDeletes.
--
-- Element 0 has expired, and is kept for its total. Totals wrap at TOTAL_MODULUS. In a
-- log that has been shifted, the time of element 0 is the last shift.

-- The source of a slot migration rejects a script's access to a key that the script
-- has deleted. Logs are therefore recorded here, by key, and deleted at the end.
pendingDeletes = {}
local expireCommand = expiryBase == 0 and 'PEXPIREAT' or 'PEXPIRE'
local corrupt -- set if the current log has an invalid type, length or entry

local function decodeEntry(entry)
  if #entry == LOG_ENTRY_SIZE then
    local at, total = unpackFrom(LOG_ENTRY, entry)
    if at < MAX_OPERAND then return at, total end
  end
  corrupt = true
  return 0, 0
end

-- readHead returns the first four entries, which suffice for most operations.
local function readHead(key)
  local head = pendingDeletes[key] and {} or redis.pcall('LRANGE', key, '0', '3')
  if head.err and not string.find(head.err, 'WRONGTYPE', 1, true) then error(head.err) end
  corrupt = head.err ~= nil or #head == 1
  return head
end

-- getShift returns the shift that element 0 holds, or nil if it holds a time.
local function getShift(head)
  if expiryBase == 0 and string.byte(head[1], 7) == 0 then -- a time exceeds 6 bytes
    local shift = decodeEntry(head[1])
    return shift > 0 and shift or nil
  end
end

-- prepareWrite determines isFull before a write to an existing key that would not.
local function prepareWrite(key)
  if isFull == nil then tryFirstWrite('SET', key, '', 'NX') end
end

-- getLogTTLExpiry returns the time at which a log's key expires. newestAt is rounded
-- up to a multiple of period/TTL_STEPS, so that most charges need no TTL update.
local function getLogTTLExpiry(newestAt, period)
  local step = (period - period % TTL_STEPS) / TTL_STEPS
  return newestAt + period + -newestAt % step
end

-- replaceTail replaces the elements from index on, which must be at least 1.
local function replaceTail(key, period, index, entries, newestAt)
  prepareWrite(key)
  call('LTRIM', key, '0', string.format('%d', index - 1))
  for i = 1, #entries, 1000 do -- unpack is limited by Lua's stack
    call('RPUSH', key, unpack(entries, i, math.min(i + 999, #entries)))
  end
  call(expireCommand, key, formatExpiry(getLogTTLExpiry(newestAt, period) - expiryBase))
end

-- shiftLog moves every entry back by shift, unless the log is corrupt.
local function shiftLog(key, period, shift, newestAt)
  local entries = call('LRANGE', key, '0', '-1')
  local _, expiredTotal = decodeEntry(table.remove(entries, 1))
  for i = 1, #entries do
    local at, total = decodeEntry(entries[i])
    entries[i] = pack(LOG_ENTRY, math.max(at - shift, 0), total)
  end
  if corrupt then return end
  replaceTail(key, period, 1, entries, newestAt - shift)
  call('LSET', key, '0', pack(LOG_ENTRY, shift < 2 ^ 48 and shift or 0, expiredTotal))
end

local function getEntry(key, head, index)
  local entry = head[index + 1] or #head == 4 and call('LINDEX', key, string.format('%d', index))
  if entry then return decodeEntry(entry) end
end

-- findEntry returns the index and time of the first entry, from index low, whose
-- time exceeds afterTime and whose total is at least minAmount above baseTotal. It
-- uses exponential search, since that entry is usually close to low.
local function findEntry(key, head, low, afterTime, baseTotal, minAmount)
  local high, step, foundAt = nil, 1, nil
  while not high or low < high do
    local index = high and math.floor((low + high) / 2) or low + step - 1
    local at, total = getEntry(key, head, index)
    if not at or at > afterTime and (total - baseTotal) % TOTAL_MODULUS >= minAmount then
      high, foundAt = index, at
    else
      low, step = index + 1, step * 2
    end
  end
  return low, foundAt
end

-- readLog returns the state, followed by the arguments of chargeLog: the index of the
-- oldest unexpired entry, the newest entry's time and total, and the head. The index is
-- nil if the key is absent, and 0 if every entry has expired.
function readLog(key, period, resolution, capacity, cost)
  local head = readHead(key)
  if #head > 1 then
    local newestAt, total = decodeEntry(#head < 4 and head[#head] or call('LINDEX', key, '-1'))
    if newestAt - now > MAX_STALL and newestAt - now >= resolution and expiryBase == 0 then
      shiftLog(key, period, newestAt - now - (newestAt - now) % resolution, newestAt)
      if not corrupt then return readLog(key, period, resolution, capacity, cost) end
    end
    local readAt = now > newestAt and now or newestAt
    if readAt >= newestAt + period and not corrupt then return readAt, readAt, 0, 0, 0 end

    local oldestIndex, blockingAt, _, expiredTotal = 1, (decodeEntry(head[2]))
    if blockingAt > readAt - period then
      _, expiredTotal = decodeEntry(head[1])
    else
      oldestIndex, blockingAt = findEntry(key, head, 2, readAt - period, 0, 0)
      _, expiredTotal = getEntry(key, head, oldestIndex - 1)
    end
    local used = (total - expiredTotal) % TOTAL_MODULUS
    local excess = cost < capacity and used + cost - capacity or used
    if excess > 1 then _, blockingAt = findEntry(key, head, oldestIndex, readAt - period, expiredTotal, excess) end
    if blockingAt and used <= MAX_USED and not corrupt then
      return readAt, newestAt + period, used, blockingAt, oldestIndex, newestAt, total, head
    end
    corrupt = true
  end
  if corrupt then
    corruptCount = corruptCount + 1
    prepareWrite(key)
    call('DEL', key)
  end
  return now, now, 0, 0
end

function chargeLog(key, period, at, cost, oldestIndex, newestAt, total, head)
  local entry = pack(LOG_ENTRY, at, ((total or 0) + cost) % TOTAL_MODULUS)
  if not total then
    local base = pack(LOG_ENTRY, 0, 0)
    if isFull ~= nil or not tryFirstWrite('RPUSH', key, base, entry) then call('RPUSH', key, base, entry) end
    if oldestIndex or pendingDeletes[key] then call('LTRIM', key, '-2', '-1') end
    pendingDeletes[key] = nil
  elseif at == newestAt then
    if isFull ~= nil or not tryFirstWrite('LSET', key, '-1', entry) then call('LSET', key, '-1', entry) end
  elseif isFull ~= nil or not tryFirstWrite('RPUSH', key, entry) then
    call('RPUSH', key, entry)
  end
  if total and oldestIndex > 1 then
    local shift = getShift(head)
    if shift then
      local _, expiredTotal = getEntry(key, head, oldestIndex - 1)
      call('LSET', key, string.format('%d', oldestIndex - 1), pack(LOG_ENTRY, shift, expiredTotal))
    end
    call('LTRIM', key, string.format('%d', oldestIndex - 1), '-1')
  end
  if not total or at + period > getLogTTLExpiry(newestAt, period) then
    call(expireCommand, key, formatExpiry(getLogTTLExpiry(at, period) - expiryBase))
  end
end

if HAS_OTHER_MODES then
  -- refundLog subtracts amount from the charge whose time is `at`, and from all later
  -- totals. It does not modify a corrupt log, which readLog deletes.
  function refundLog(key, period, amount, at)
    local head = readHead(key)
    if #head < 2 then return end
    local index, foundAt = findEntry(key, head, 1, at - 1, 0, 0)
    local shift = foundAt ~= at and getShift(head)
    if shift then -- the charge may predate the shift
      at = at - shift
      index, foundAt = findEntry(key, head, 1, at - 1, 0, 0)
    end
    if foundAt ~= at then return end

    local tail = call('LRANGE', key, string.format('%d', index - 1), '-1')
    local newestAt, totalBefore = decodeEntry(tail[1])
    local _, totalAfter = decodeEntry(tail[2])
    local charged = (totalAfter - totalBefore) % TOTAL_MODULUS
    amount = math.min(amount, charged)
    local rewritten = {}
    for i = amount == charged and 3 or 2, #tail do
      local total
      newestAt, total = decodeEntry(tail[i])
      rewritten[#rewritten + 1] = pack(LOG_ENTRY, newestAt, (total - amount) % TOTAL_MODULUS)
    end
    if corrupt then return end
    if index + #rewritten == 1 or newestAt + period <= now then
      pendingDeletes[key] = true
    else
      replaceTail(key, period, index, rewritten, newestAt)
    end
  end
end
