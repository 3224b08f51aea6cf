-- For wrk with one thread: repeats one request, and counts how often each distinct body comes back.
-- Lua interns strings, so that is one table look-up an answer. The caller checks the bodies afterwards.
local ffi = require("ffi")
ffi.cdef("int clock_gettime(int clock, long *time);")
local MONOTONIC, time = 1, ffi.new("long[2]")
local only_thread, start, finish, alone, previous

local function milliseconds()
  ffi.C.clock_gettime(MONOTONIC, time)
  return tonumber(time[0]) * 1e3 + tonumber(time[1]) / 1e6
end

function setup(thread)
  only_thread = thread
end

function init(args)
  local message = assert(io.open(args[1], "rb")):read("*a")
  -- Without a global request(), wrk asks once and then sends the same bytes by itself.
  wrk.format = function() return message end
  previous = milliseconds()
  start = previous + args[2] * 1e3
  finish, alone = start + args[3] * 1e3, args[4] == "1"
  bodies, counts, gaps, measured, failed = {}, {}, {}, 0, 0
end

local places = {}

function response(status, _, body)
  local now = milliseconds()
  if status == 200 then
    local place = places[body]
    if not place then
      place = #bodies + 1
      -- As hex, since a string is cut at its first zero on the way to done().
      bodies[place] = body:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end)
      places[body], counts[place] = place, 0
    end
    counts[place] = counts[place] + 1
    if start <= now and now < finish then
      measured = measured + 1
      -- From one answer to the next, which is how `ortyard bench` times a job.
      if alone then gaps[measured] = now - previous end
    end
  else
    failed = failed + 1
  end
  previous = now
end

function done(summary)
  local function get(name) return only_thread:get(name) end
  local fields, times, sorted, errors = {}, get("counts"), get("gaps"), summary.errors
  for place, hex in ipairs(get("bodies")) do fields[place] = ('"%s": %d'):format(hex, times[place]) end
  table.sort(sorted)
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  print(('{"measured": %d, "failed": %d, "p50_ms": %s, "bodies": {%s}}'):format(
    get("measured"), get("failed") + lost, sorted[math.floor(#sorted / 2) + 1] or "null", table.concat(fields, ", ")))
end
