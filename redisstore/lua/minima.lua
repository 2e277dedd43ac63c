-- The part of decide.lua that bounds refunds to buckets. It sets minima.
--
-- A stack is a flat array with four numbers for each minimum: end, used, fraction, and 1
-- if it is exact. Its field `shift` is the counter's last clock shift.

local keyIndexes = {} -- of the minima key, by that of the counter
for keyIndex = #keys - minimaKeyCount + 1, #keys do
  local counterIndex
  counterIndex, offset = unpackFrom(COUNTER_INDEX, request, offset)
  keyIndexes[counterIndex] = keyIndex
end

local function isBelow(used, fraction, otherUsed, otherFraction)
  return used < otherUsed or used == otherUsed and fraction < otherFraction
end

local function subtractLevel(used, fraction, amount, amountFraction, fractionsPerToken)
  if not isBelow(amount, amountFraction, used, fraction) then return 0, 0 end
  if fraction < amountFraction then used, fraction = used - 1, fraction + fractionsPerToken end
  return used - amount, fraction - amountFraction
end

local function removeMinimum(stack, first)
  for _ = 1, 4 do table.remove(stack, first) end
end

-- loadMinima returns the minima that are below the counter's current usage, with their
-- times moved back by shift.
local function loadMinima(index, used, fraction, shift)
  if used == 0 and fraction == 0 then return { shift = 0 } end
  local storedAt, _, storedUsed, storedFraction = unpackFrom(STATE, values[index])
  local value, stack = keyIndexes[index] and values[keyIndexes[index]], nil
  local count = value and (#value - MINIMA_HEADER_SIZE) / MINIMUM_SIZE
  if count and count >= 0 and count <= MAX_MINIMA and count % 1 == 0 then
    local writtenAt, writtenUsed, writtenFraction, lastShift, first = unpackFrom(MINIMA_HEADER, value)
    if writtenAt == storedAt and writtenUsed == storedUsed and writtenFraction == storedFraction then
      stack = { unpackFrom(string.rep(MINIMUM, count), value, first) }
      stack[#stack], stack.shift = nil, lastShift -- the last result is an offset
    end
  end
  stack = stack or { storedAt, 0, 0, 0, shift = 0 }
  while #stack > 0 and not isBelow(stack[#stack - 2], stack[#stack - 1], used, fraction) do
    removeMinimum(stack, #stack - 3)
  end
  if shift > 0 then
    for i = 1, #stack, 4 do stack[i] = math.max(stack[i] - shift, 0) end
    stack.shift = shift
  end
  return stack
end

-- refundBucket updates stack, and returns the usage after the refund.
local function refundBucket(stack, at, used, fraction, amount, chargedAt, period, rate, resolution)
  local first, amountFraction, fractionsPerToken = 1, 0, period * resolution
  while stack[first] and stack[first] <= chargedAt do first = first + 4 end
  if stack[first] then
    local bound, boundFraction = stack[first + 1], stack[first + 2]
    if stack[first + 3] == 0 then
      local whole, remainder = mulDiv(at - chargedAt, rate, period)
      local left, leftFraction = subtractLevel(amount, 0, whole, remainder * resolution, fractionsPerToken)
      if isBelow(bound, boundFraction, left, leftFraction) then bound, boundFraction = left, leftFraction end
    end
    if bound < amount then amount, amountFraction = bound, boundFraction end
    for i = first, #stack, 4 do
      stack[i + 1], stack[i + 2] = subtractLevel(stack[i + 1], stack[i + 2], amount, amountFraction, fractionsPerToken)
    end
  end
  used, fraction = subtractLevel(used, fraction, amount, amountFraction, fractionsPerToken)

  local nextUsed, nextFraction, nextExact = used, fraction, 1
  for i = #stack - 3, 1, -4 do
    local minUsed, minFraction, exact = stack[i + 1], stack[i + 2], stack[i + 3]
    if isBelow(minUsed, minFraction, nextUsed, nextFraction) or minUsed == nextUsed and minFraction == nextFraction and exact > nextExact then
      nextUsed, nextFraction, nextExact = minUsed, minFraction, exact
    else
      removeMinimum(stack, i)
    end
  end
  return used, fraction
end

-- pushMinimum records the usage before a charge.
local function pushMinimum(stack, at, used, fraction)
  local length = #stack
  if length > 0 and stack[length - 3] >= at then return end
  stack[length + 1], stack[length + 2], stack[length + 3], stack[length + 4] = at, used, fraction, 1
  if length < 4 * MAX_MINIMA then return end
  local closest, leastRatio = 5, math.huge
  for i = 5, length - 3, 4 do
    local ratio = (stack[i + 5] + 1) / (stack[i + 1] + 1)
    if ratio < leastRatio then closest, leastRatio = i, ratio end
  end
  stack[closest], stack[closest + 3] = stack[closest + 4], 0
  removeMinimum(stack, closest + 4)
end

-- storeMinima writes stack for the counter's new state, or deletes it with the counter.
local function storeMinima(index, stack, at, used, fraction, ttlExpiry)
  local keyIndex, isEmpty = keyIndexes[index], used == 0 and fraction == 0
  if not values[keyIndex] then
    if isFull == nil and not isEmpty then tryFirstWrite('SETRANGE', keys[keyIndex], '0', '') end
    if isFull or isEmpty then return end
  end
  pendingWrites[keyIndex] = ttlExpiry
  values[keyIndex] = not isEmpty and pack(MINIMA_HEADER .. string.rep(MINIMUM, #stack / 4), at, used, fraction, stack.shift, unpack(stack))
end

minima = { keyIndexes = keyIndexes, load = loadMinima, refund = refundBucket, push = pushMinimum, store = storeMinima }
