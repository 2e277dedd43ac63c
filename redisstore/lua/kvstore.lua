-- Reads or writes one table of the key-value store that nodes share.
--
-- KEYS[1]  a hash. The field '' holds the table's version. Every other field holds a
--          record: a 16-digit revision, a 16-digit expiry in Unix ms, and the value.
-- KEYS[2]  the log, a list. An entry is the 12-character ID of the call that appended it,
--          'w' (written) or 'm' (moved), a record's 16-digit revision, and its name.
--          It is absent while a slot migration prevents a call with two keys.
-- ARGV[1]  the caller's time in Unix ms
-- ARGV[2]  the random ID of this call
-- ARGV[3]  for a read, the cursor; for a write, the name of the record
-- ARGV[4]  the record to write; absent for a read
-- ARGV[5]  the maximum number of records
-- ARGV[6]  the maximum total length of their names and values
--
-- A write returns 1, 0 if the stored record has an equal or higher revision, or -1 if the
-- table is full. A read returns the next cursor, whether it restarted, whether there are
-- more pages, and then each name and record.
--
-- The log names every record, so it is also the index by which the whole table is read
-- in pages; the documented ACL has no HSCAN. Entries are numbered from head + 1 to tail.
-- Each write removes up to sweepEntries from the head (more if the table is full), and
-- moves the current ones to the tail.
--
-- The version is 'ID tail head records bytes', with the ID of the last entry. A node that
-- predates the log writes a random version instead, and the log is then rebuilt.
--
-- A cursor is 'ID position' of the last entry read, and between pages also ' end mode'.
-- After a flush, a failover or a rebuild, that position has another ID or none. A read
-- without KEYS[2] returns the whole table, and the version as its cursor.
--
-- On a full Redis, a script may allocate memory only after a write command. Each path
-- therefore begins with DEL, HDEL or LTRIM, which are allowed there.

local key, log, now, callID = KEYS[1], KEYS[2], tonumber(ARGV[1]), ARGV[2]

-- A reader may lag by minEntries without a restart, however small the table is. With
-- sweepEntries removed per write, the log has at most 4/3 entries per record beyond that.
local minEntries, sweepEntries, fullSweepEntries = 256, 4, 256
local pageEntries, pageBytes = 512, 131072

local function getRevision(record) return tonumber(string.sub(record, 1, 16)) or 0 end
local function getTTL(record) return (tonumber(string.sub(record, 17, 32)) or 0) - now end
local function getSize(name, record) return record and #name + #record - 32 or 0 end
local function formatEntry(kind, name, record) return callID .. kind .. string.sub(record, 1, 16) .. name end
local function hasID(entry, id) return type(entry) == 'string' and string.sub(entry, 1, 12) == id end

local version = redis.call('HGET', key, '') or ''
local lastID, tail, head, count, bytes = string.match(version, '^(%w+) (%d+) (%d+) (%d+) (%d+)$')
tail, head, count, bytes = tonumber(tail), tonumber(head), tonumber(count), tonumber(bytes)
local hasLog = log and lastID and hasID(redis.pcall('LINDEX', log, -1), lastID)

-- extendTTL raises the TTL of both keys to at least ttl ms.
local function extendTTL(ttl)
  ttl = string.format('%.0f', math.max(ttl, redis.call('PTTL', key), 1))
  redis.call('PEXPIRE', key, ttl)
  if log then redis.call('PEXPIRE', log, ttl) end
end

local function saveVersion(ttl)
  redis.call('HSET', key, '', string.format('%s %.0f %.0f %.0f %.0f', lastID, tail, head, count, math.max(bytes, 0)))
  extendTTL(ttl)
end

local function appendEntries(entries)
  for i = 1, #entries, pageEntries do
    redis.call('RPUSH', log, unpack(entries, i, math.min(i + pageEntries - 1, #entries)))
  end
  if #entries > 0 then lastID, tail = callID, tail + #entries end
end

-- appendAllRecords appends each name and unexpired record to list, and deletes expired records.
-- It is the only step whose time depends on the size of the table.
local function appendAllRecords(list)
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    local name, record = fields[i], fields[i + 1]
    if name ~= '' and getTTL(record) > 0 then
      list[#list + 1], list[#list + 2] = name, record
    elseif name ~= '' then
      redis.call('HDEL', key, name)
    end
  end
  return list
end

local function rebuildLog()
  redis.call('DEL', log)
  local fields, entries, maxTTL = appendAllRecords({}), {}, 0
  tail, head, count, bytes = 0, 0, #fields / 2, 0
  for i = 1, #fields, 2 do
    local name, record = fields[i], fields[i + 1]
    entries[#entries + 1], bytes, maxTTL = formatEntry('w', name, record), bytes + getSize(name, record), math.max(maxTTL, getTTL(record))
  end
  appendEntries(entries)
  if count > 0 then saveVersion(maxTTL) else redis.call('DEL', key) end
end

-- sweepLog removes up to limit entries from the head, and deletes their expired records.
local function sweepLog(limit)
  if limit <= 0 then return end
  local entries, moved = redis.call('LRANGE', log, 0, limit - 1), {}
  redis.call('LTRIM', log, #entries, -1)
  head = head + #entries
  for _, entry in ipairs(entries) do
    local name = string.sub(entry, 30)
    local record = redis.call('HGET', key, name)
    if record and getTTL(record) <= 0 then
      redis.call('HDEL', key, name)
      count, bytes = count - 1, bytes - getSize(name, record)
    elseif record and string.sub(record, 1, 16) == string.sub(entry, 14, 29) then
      moved[#moved + 1] = formatEntry('m', name, record)
    end
  end
  appendEntries(moved)
  -- A node that predates the log deletes expired records without counting them.
  count = math.max(math.min(count, tail - head), 0)
  if count == 0 then bytes = 0 end
end

local function writeRecord(name, record, maxCount, maxBytes)
  local previous = redis.call('HGET', key, name)
  if previous and getTTL(previous) > 0 and getRevision(previous) >= getRevision(record) then return 0 end
  if not log or not hasLog and previous then -- a heartbeat in a rolling upgrade must not read the table
    redis.call('HDEL', key, name)
    redis.call('HSET', key, '', callID, name, record)
    extendTTL(getTTL(record))
    return 1
  end
  if hasLog then redis.call('LTRIM', log, 0, -1) else rebuildLog() end

  local function getTotals()
    local replaced = redis.call('HGET', key, name)
    return count + (replaced and 0 or 1), bytes + getSize(name, record) - getSize(name, replaced)
  end
  sweepLog(math.min(sweepEntries, tail - head - minEntries))
  local newCount, newBytes = getTotals()
  if newCount > maxCount or newBytes > maxBytes then
    sweepLog(fullSweepEntries)
    newCount, newBytes = getTotals()
  end
  if newCount > maxCount or newBytes > maxBytes then
    if tail > head then saveVersion(0) end
    return -1
  end
  count, bytes = newCount, newBytes
  redis.call('HSET', key, name, record)
  appendEntries({ formatEntry('w', name, record) })
  saveVersion(getTTL(record))
  return 1
end

local function readPage(cursor)
  if not log then return appendAllRecords({ version, '1', '0' }) end
  if not hasLog then rebuildLog() end
  if tail == head then return { 'empty', '1', '0' } end
  local id, position, last, mode = string.match(cursor, '^(%w+) (%d+) ?(%d*) ?(%a*)$')
  position, last = tonumber(position), math.min(tonumber(last) or tail, tail)
  local restarted = not (id and position > head and hasID(redis.call('LINDEX', log, position - head - 1), id))
  if restarted then position, last, mode = head, tail, 'all' end

  -- lastIndexes holds each name's last entry in the page. A reader of changes skips the
  -- moved entries, because it has read them at their earlier positions.
  local entries = redis.call('LRANGE', log, position - head, math.min(position + pageEntries, last) - head - 1)
  local lastIndexes = {}
  for i, entry in ipairs(entries) do
    if mode == 'all' or string.sub(entry, 13, 13) == 'w' then lastIndexes[string.sub(entry, 30)] = i end
  end
  local reply, size = { '', restarted and '1' or '0', '0' }, 0
  for i, entry in ipairs(entries) do
    local name = string.sub(entry, 30)
    local record = lastIndexes[name] == i and redis.call('HGET', key, name)
    if record and getTTL(record) > 0 then reply[#reply + 1], reply[#reply + 2] = name, record end
    id, position, size = string.sub(entry, 1, 12), position + 1, size + (record and #name + #record or 0)
    if size >= pageBytes then break end
  end
  reply[1] = string.format('%s %.0f', id, position)
  if position < last then reply[1], reply[3] = string.format('%s %.0f %s', reply[1], last, mode), '1' end
  return reply
end

if ARGV[4] then return writeRecord(ARGV[3], ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])) end
return readPage(ARGV[3])
