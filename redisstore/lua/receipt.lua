-- Decides a batch and stores its reply as a receipt or, if KEYS has no counters,
-- determines whether such a call was applied. script.go defines the upper-case names.
--
-- KEYS  those of decide.lua, if any, followed by the receipt's key
-- ARGV  those of decide.lua, if any, followed by two doubles: the call's sequence number,
--       and Redis's estimated time in Unix ms when it was sent, or 0 if TIME is forbidden
--
-- The key holds a sequence number, followed by the reply of that call. Without a reply,
-- it is a fence. No call with that sequence number or a lower one is applied afterwards.
--
-- The result is one of:
--   a string      the call's reply
--   0             the call was not applied, and is fenced
--   Redis's time  it differs from the estimate by more than RECEIPT_WINDOW. The call is not
--                 applied now, and a receipt from earlier may have expired.

local function decide(KEYS)
  -- include decide.lua
end

local key, isDecision = KEYS[#KEYS], #KEYS > 1
local sequence, sentAt = struct.unpack('<dd', ARGV[#ARGV])

local values = redis.pcall('MGET', key)
if values.err then -- see the MGET in decide.lua
  local expired = string.find(values.err, 'non local key') or string.find(values.err, 'rehashing')
  return expired and redis.error_reply('TRYAGAIN a receipt expired during a slot migration') or values
end
local stored = values[1] or ''
local storedSequence = #stored >= 8 and struct.unpack('<d', stored) or 0
if storedSequence >= sequence then
  return storedSequence == sequence and #stored > 8 and string.sub(stored, 9) or 0
end

-- The receipt of an earlier call shows that this one was not applied, even after the window.
if sentAt ~= 0 and (isDecision or storedSequence == 0) then
  local time = redis.call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)
  if math.abs(now - sentAt) > RECEIPT_WINDOW then return now end
end

local reply, receipt = 0, struct.pack('<d', sequence)
if isDecision then
  reply = decide({ unpack(KEYS, 1, #KEYS - 1) })
  if type(reply) ~= 'string' then return reply end -- an error, before any write
  receipt = receipt .. reply
end
if redis.pcall('SET', key, receipt, 'PX', 'RECEIPT_TTL').err then
  -- A full Redis rejects SET only as a script's first write command (scriptVerifyOOM in
  -- its script.c). LTRIM is a write command that it accepts, and changes no string.
  redis.pcall('LTRIM', key, '0', '-1')
  redis.call('SET', key, receipt, 'PX', 'RECEIPT_TTL')
end
return reply
