-- The part of decide.lua that decides one check. It reads the counter at keys[index], lowers
-- allowedCount to the number of decisions that the check admits, calls decideCheck for the
-- group's next check, and then charges. It advances offset to the end of the group. The
-- variables from nextKeyDelta to maxDelay are the fields of a CHECK, and are not modified.
--
-- creation, if set, means that the checks so far create a key if allowedCount exceeds it.
-- If Redis is then full, the final allowedCount is -1 and no check changes its usage.

local at, expires, used, extra, ttlExpiry, refund = now, now, 0, 0, 0, 0
local shift, changed, chargedAt, oldestIndex, newestAt, total, head, stack = 0
if HAS_OTHER_MODES and mode >= FORCE then
  if mode == FORCE or mode == RENEW then refund, chargedAt, offset = unpackFrom(REFUND, request, offset) end
  changed = refund > 0 or mode == CLEAR
end

-- Advance
local value = values[index]
if IS_LOG then
  if refund == 0 or cost > 0 then -- a log is read after its refund
    at, expires, used, extra, oldestIndex, newestAt, total, head = readLog(keys[index], period, resolution, capacity, cost)
    value = oldestIndex or pendingDeletes[keys[index]] -- whether the key exists
  end
  if mode == CLEAR then at, expires, used, extra = now, now, 0, 0 end
elseif value and (IS_CONDITIONAL or mode ~= CLEAR) then
  local storedAt
  if #value == STATE_SIZE then storedAt, expires, used, extra, ttlExpiry = unpackFrom(STATE, value) end
  if not (storedAt and storedAt < MAX_OPERAND and expires <= ttlExpiry and ttlExpiry - storedAt <= MAX_LIFETIME
    and used >= 0 and used <= MAX_USED and extra >= 0 and extra <= MAX_OPERAND) then
    corruptCount, changed, storedAt, expires, ttlExpiry = corruptCount + 1, true, at, at, 0
  end
  if storedAt > at then
    if storedAt - at > MAX_STALL and expiryBase == 0 then
      -- Redis's clock has stepped back. Windows must stay aligned, so they move by whole periods.
      shift = storedAt - at - (IS_BUCKET and 0 or (storedAt - at) % period)
      if shift > 0 then storedAt, expires, ttlExpiry, changed = storedAt - shift, expires - shift, 0, true end
      if IS_FIXED_WINDOW then extra = math.max(extra - shift, 0) end
    end
    at = storedAt
  end
  if at >= expires then
    used = -1
  elseif IS_BUCKET then
    local whole, remainder = 0, (at - storedAt) * rate
    if remainder >= period then whole, remainder = mulDiv(at - storedAt, rate, period) end
    used, extra = used - whole, extra - remainder * resolution
    if extra < 0 then used, extra = used - 1, extra + period * resolution end
  elseif IS_SLIDING_COUNTER and storedAt < at - (at - windowOffset) % period then
    used, extra = 0, used
  elseif IS_FIXED_WINDOW and rate > 0 then -- a billing anchor, which may have changed
    local windowEnd = at - (at - windowOffset) % period + period
    if extra < (at < windowOffset and windowOffset - rate or windowEnd - period) then
      used = -1
    elseif expires ~= windowEnd then
      expires, changed = windowEnd, changed or mode ~= PEEK
    end
  end
  if used < 0 then expires, used, extra = at, 0, 0 end
end

-- Refund
if changed and refund > 0 and not IS_LOG then
  if IS_BUCKET then stack = minima.load(index, used, extra, shift) end
  if chargedAt > at and chargedAt ~= CURRENT_WINDOW and expiryBase == 0 then
    -- The charge may predate a clock step. If the shift is not known, it is not refunded.
    local horizon = stack and at + MAX_STALL or at - (at - windowOffset) % period + period - 1
    if chargedAt > horizon then chargedAt = chargedAt - (stack and stack.shift or shift) end
    if chargedAt > horizon then chargedAt = 0 end
  end
  if stack then
    used, extra = minima.refund(stack, at, used, extra, refund, chargedAt, period, rate, resolution)
  elseif chargedAt >= (IS_FIXED_WINDOW and extra or at - (at - windowOffset) % period) then
    used = math.max(used - refund, 0)
  elseif IS_SLIDING_COUNTER and chargedAt >= at - (at - windowOffset) % period - period then
    extra = math.max(extra - refund, 0)
  end
end

-- Available
local availableNow, available = capacity - used
if IS_BUCKET then
  if maxDelay > 0 then
    local whole, remainder = mulDiv(maxDelay, rate, period)
    available = availableNow + whole - (extra > remainder * resolution and 1 or 0)
  end
  if extra > 0 then availableNow = availableNow - 1 end
elseif IS_SLIDING_COUNTER then
  local weighted, remainder = mulDiv(extra, period - (at - windowOffset) % period, period)
  availableNow = availableNow - weighted - (remainder > 0 and 1 or 0)
end
available = available or availableNow
local withinLimit = cost <= available and cost <= capacity
if not withinLimit then
  if CAN_REFUSE then allowedCount = 0 end
elseif allowedCount * cost > available and IS_CONDITIONAL then
  allowedCount = (available - available % cost) / cost
end

if not value and cost > 0 then
  if mode == FORCE or mode == RENEW or mode == CHARGE_AVAILABLE and availableNow > 0 then
    creation = -1
  elseif IS_CONDITIONAL and withinLimit then
    creation = creation or 0
  end
end
if HAS_NEXT_CHECK then
  allowedCount, offset = decideCheck(index + nextKeyDelta, allowedCount, creation, unpackFrom(CHECK, request, offset))
elseif creation and allowedCount > creation then
  if isFull == nil then tryFirstWrite('SETRANGE', keys[index], '0', '') end -- changes nothing
  if isFull then allowedCount = -1 end
end

if allowedCount < 0 then
  reply[replyLength + 1], reply[replyLength + 2], replyLength = FLAGS_FULL, pack(STATE, 0, 0, 0, 0, 0), replyLength + 2
else
  -- A log's refund is written at once, so it waits until the decision cannot fail.
  if changed and IS_LOG then
    local key = keys[index]
    if refund > 0 then
      refundLog(key, period, refund, chargedAt - chargedAt % resolution)
      at, expires, used, extra, oldestIndex, newestAt, total, head = readLog(key, period, resolution, capacity, cost)
      withinLimit = cost <= capacity - used
    end
    if oldestIndex and used == 0 then pendingDeletes[key] = true end
  end

  -- Charge
  local amount = 0
  if IS_CONDITIONAL then
    if withinLimit then amount = allowedCount * cost end
  elseif mode == FORCE or mode == RENEW then
    amount = cost
  elseif mode == CHARGE_AVAILABLE then
    amount = math.min(cost, availableNow)
  end
  local charged, hasMinima = amount > 0
  if USES_MINIMA and (charged or changed) and minima.keyIndexes[index] then
    hasMinima, stack = true, stack or minima.load(index, used, extra, shift)
    if charged then minima.push(stack, at, used, extra) end
  end
  if charged then
    if used + amount > MAX_USED then amount = MAX_USED - used end
    if used == 0 and (IS_FIXED_WINDOW or IS_LOG) then extra = at - at % resolution end
    used = used + amount
    if HAS_METERS and rate < 0 and extra ~= -rate then -- see quotaCodeOffset in meter.go
      extra, unindexedMeters = -rate, unindexedMeters or {}
      unindexedMeters[index] = true
    end
  end

  -- Expiry
  local mustWrite = charged or changed
  if IS_LOG then
    if charged then
      expires = at - at % resolution + period
      chargeLog(keys[index], period, at - at % resolution, amount, oldestIndex, newestAt, total, head)
    end
    mustWrite = false
  elseif mustWrite then
    if IS_BUCKET then
      local lifetime = (extra + -extra % resolution) / resolution -- both divisions round up
      if rate == 1 then -- true whenever the limit's rate divides its period
        lifetime = lifetime + used * period
      else
        local whole, remainder = mulDiv(used, period, rate)
        lifetime = lifetime + remainder
        lifetime = whole + (lifetime + -lifetime % rate) / rate
      end
      expires = at + (lifetime < MAX_LIFETIME and lifetime or MAX_LIFETIME)
    elseif IS_SLIDING_COUNTER and used > 0 then
      expires = at - (at - windowOffset) % period + 2 * period
    elseif (IS_SLIDING_COUNTER and extra or used) > 0 then
      expires = at - (at - windowOffset) % period + period
    else
      expires = at
    end
    if expires > ttlExpiry then
      local ttl = IS_BUCKET and math.min((expires - at) * TTL_MULTIPLIER, (mulDiv(capacity, period, rate))) or 0
      ttlExpiry = math.max(expires, at + ttl)
      pendingWrites[index] = ttlExpiry
    elseif not pendingWrites[index] then
      pendingWrites[index] = 0
    end
    if hasMinima then minima.store(index, stack, at, used, extra, ttlExpiry) end
  end

  value = pack(STATE, at, expires, used, extra, ttlExpiry)
  if mustWrite then values[index] = expires > at and value end
  local stateIndex = replyLength + 2
  reply[stateIndex - 1] = charged and (withinLimit and FLAGS_WITHIN_LIMIT_CHARGED or FLAGS_CHARGED)
    or withinLimit and FLAGS_WITHIN_LIMIT or FLAGS_NONE
  reply[stateIndex], replyLength = value, stateIndex
end
