-- Sends prebuilt requests in round-robin order. args[1] is a file of requests, each
-- preceded by a line with its length in bytes. A response function would slow wrk down,
-- so none is defined.
local requests, request_count, index = {}, 0, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    request_count = request_count + 1
    requests[request_count] = file:read(tonumber(length))
  end
  io.stderr:write("ready\n")
end

function request()
  index = index % request_count + 1
  return requests[index]
end

function done(summary)
  local errors = summary.errors
  io.stderr:write(string.format("%d %d %d %d\n",
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout, summary.duration))
end
