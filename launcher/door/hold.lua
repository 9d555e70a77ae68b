-- Holds a request while no engine is up. HAProxy by itself would answer 503 at once.

local POLL_MS = 50 -- and longer in a crowd, which would keep HAProxy busy
local GONE_AFTER = 1.5 -- HAProxy may drop an action without a word, and it then stops reporting
local SMALL_BODY, LARGE_BODY_PLACES = 128 * 1024, 6 -- a large one fills a buffer at each stage of its way

local MESSAGES = {
  down = "No engine is serving.",
  full = "No engine is serving, and too many requests wait (LAUNCH_DOOR_QUEUE).",
  late = "No engine came up in time (LAUNCH_DOOR_WAIT).",
}

local waiters = {}
local waited, waited_seconds, longest_wait = 0, 0, 0

local function now()
  local time = core.now()
  return time.sec + time.usec / 1e6
end

local function census()
  local count, places, oldest = 0, 0, now() - GONE_AFTER
  for waiter in pairs(waiters) do
    if waiter.seen < oldest then
      waiters[waiter] = nil
    else
      count, places = count + 1, places + waiter.places
    end
  end
  return count, places
end

local function places_for(txn)
  local is_large = txn.f:req_hdr_cnt("transfer-encoding") > 0 or (txn.f:req_hdr_val("content-length") or 0) > SMALL_BODY
  return is_large and math.min(LARGE_BODY_PLACES, txn:get_var("proc.places")) or 1
end

local function has_left(txn)
  local id = txn.sf:req_hdr("x-launch-request")
  return txn.sc:in_table(id, "replay") == "1" and txn.sc:table_conn_cur(id, "replay") == "0"
end

local function hold(txn)
  local began = now()
  local waiter = { seen = began, places = places_for(txn) }
  if txn:get_var("proc.refusing") == 1 then return "down" end
  local ahead, taken = census()
  if taken + waiter.places > txn:get_var("proc.places") then return "full" end
  waited = waited + 1
  local refusal
  while not refusal and txn.f:nbsrv("engines") == 0 and txn.sf:stopping() == "0" do
    waiters[waiter] = true
    core.msleep(POLL_MS + math.min(ahead // 2, 500))
    local time = now()
    waited_seconds, longest_wait = waited_seconds + time - waiter.seen, math.max(longest_wait, time - began)
    waiter.seen = time
    if txn:get_var("proc.refusing") == 1 or has_left(txn) then
      refusal = "down"
    elseif (time - began) * 1000 >= txn:get_var("proc.wait") then
      refusal = "late"
    end
  end
  waiters[waiter] = nil
  return refusal
end

core.register_action("hold", { "http-req" }, function(txn)
  local refusal = hold(txn)
  if refusal then txn:set_var("txn.refusal", refusal) end
end)

-- The body is read to its end first: a client that is cut off while it sends never sees the reply.
core.register_service("refuse", "http", function(applet)
  while #applet:receive(65536) > 0 do end
  local shape = '{"error": {"message": "%s", "type": "ServiceUnavailableError", "param": null, "code": 503}}'
  local body = shape:format(MESSAGES[applet:get_var("txn.refusal")])
  applet:set_status(599)
  applet:add_header("content-type", "application/json")
  applet:add_header("content-length", #body)
  applet:add_header("retry-after", "5")
  applet:start_response()
  applet:send(body)
end)

-- The number waiting now, and the rest since this was last asked.
core.register_cli({ "take", "waiting" }, "take waiting", function(applet)
  local line = string.format("%d %d %f %f\n", census(), waited, waited_seconds, longest_wait)
  waited, waited_seconds, longest_wait = 0, 0, 0
  applet:send(line)
end)
