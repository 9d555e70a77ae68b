-- What haproxy.cfg calls in the inner tier, and what the keeper asks over HAProxy's socket.

local balance, conversation_of = require("balance"), require("conversations")
local engines, events, now = require("engines"), require("events"), require("common").now
local replay, waiting = require("replay"), require("waiting")

local UNCOUNTED = { [401] = true, [429] = true } -- A revoked key and a rate limit are meant to refuse.
local FRAMING = { ["content-length"] = true, ["transfer-encoding"] = true, connection = true }
local LONGEST_ERROR = 65536

core.register_action("name_conversation", { "http-req" }, function(txn)
  local text = conversation_of(txn)
  if text then txn:set_var("txn.conversation", txn.c:xxh64(text)) end
end)

local function has_failed(txn)
  return txn.f:status() >= 500 or (events.are_sent(txn) and events.have_error("\n" .. txn.sf:res_body()))
end

local function count_answer(txn, engine, is_error)
  replay.answered(txn)
  if is_error then
    engine.errors = engine.errors + 1
    balance.forget(txn)
  elseif txn.sf:method() == "POST" then
    engine.served = engine.served + 1
  end
end

local function copy_of_reply(txn)
  local status, headers = txn.f:status(), {}
  for name, values in pairs(txn.http:res_get_headers()) do
    if not FRAMING[name] then headers[name] = table.move(values, 0, #values, 1, {}) end
  end
  if status == 502 then status = txn:get_var("proc.final_502") end
  return { status = status, headers = headers, body = txn.sf:res_body() }
end

core.register_action("route", { "http-req" }, function(txn)
  local last = replay.end_attempt(txn)
  if last.engine and not last.has_arrived then
    engines.mark_down(last.engine)
  elseif last.engine and engines.is_serving(last.engine) and last.error then
    count_answer(txn, last.engine, true)
    txn:set_var("txn.has_answer", true)
    return txn:done(last.error)
  end
  local refusal
  repeat
    refusal = replay.refusal(txn) or waiting.hold(txn)
  until refusal or not replay.waits_its_turn(txn)
  if refusal then
    txn:set_var("txn.refusal", refusal)
  elseif txn.sf:stopping() == "0" then
    local engine = balance.choose(txn, engines.usable())
    replay.sent(txn, engine)
    txn:set_var("txn.engine", engine.name)
    txn:set_priv(engine)
  end
end)

-- vLLM answers for a dead core as it does for a bad request, so only its /health tells the two apart. HAProxy lets
-- no action wait once the engine has closed. So the error is kept, and `route` asks when the request comes again.
core.register_action("judge", { "http-res" }, function(txn)
  local status, length, is_failure = txn.f:status(), txn.f:res_body_len(), has_failed(txn)
  local can_wait = is_failure and txn:get_var("txn.is_replayable") and length <= LONGEST_ERROR
  if (length == 0 and events.are_sent(txn)) or (can_wait and replay.keep_error(txn, copy_of_reply(txn))) then
    txn:set_var("txn.is_lost", true)
  elseif not UNCOUNTED[status] then
    count_answer(txn, txn:get_priv(), is_failure or status >= 400)
  end
end)

core.register_fetches("has_failed", has_failed)

core.register_fetches("never_arrived", function(txn)
  replay.never_arrived(txn)
  return true
end)

-- The rest of a large body is read before a refusal: a client that is cut off while it sends never sees the reply.
core.register_service("refuse_large", "http", function(applet)
  local left = tonumber(applet.headers["content-length"][0])
  while left > 0 do
    local piece = applet:receive(math.min(left, 65536))
    left = #piece > 0 and left - #piece or 0
  end
  local body = os.getenv("DOOR_REFUSAL_" .. applet:get_var("txn.refusal"))
  applet:set_status(503)
  applet:add_header("content-type", "application/json")
  applet:add_header("content-length", #body)
  applet:add_header("retry-after", "5")
  applet:start_response()
  applet:send(body)
end)

local function command(name, action)
  core.register_cli({ "door", name }, "door " .. name, function(applet, _, _, ...)
    applet:send((action(...) or "") .. "\n")
  end)
end

command("admit", function(name, host, port, has_tls, rank)
  engines.admit(name, host, tonumber(port), has_tls == "1", tonumber(rank))
end)
command("withdraw", function(name) engines.admitted[name] = nil end)
command("refuse", function(is_refusing) waiting.is_refusing = is_refusing == "1" end)
command("hand-over", balance.hand_over)

-- The counts are since the last sample, and are kept here so that none is lost with a keeper.
local replies_before, events_before = 0, 0
command("sample", function(failed_replies)
  local replies, error_events = tonumber(failed_replies), (core.frontends.door.stktable:lookup("0") or {}).gpc0 or 0
  if error_events < events_before then events_before = 0 end -- A retired process empties its tables.
  local failed = replies - replies_before + error_events - events_before
  replies_before, events_before = replies, error_events
  local rows = {}
  for name, engine in pairs(engines.admitted) do
    local down_for = now() - (engine.down_since or math.huge)
    rows[#rows + 1] = ('"%s": [%d, %d, %f]'):format(name, engine.served, engine.errors, math.max(0, down_for))
    engine.served, engine.errors = 0, 0
  end
  local shape = '{"engines": {%s}, "failed": %d, "waiting": %d, "waited": %d, "waited_seconds": %f, "longest_wait": %f}'
  return shape:format(table.concat(rows, ", "), failed, waiting.take())
end)
