-- What haproxy.cfg calls in the inner tier, and what the keeper asks over HAProxy's socket.

local balance, conversation_of = require("balance"), require("conversations")
local engines, events, now = require("engines"), require("events"), require("common").now
local replay, waiting = require("replay"), require("waiting")

local UNCOUNTED = { [401] = true, [429] = true } -- A revoked key and a rate limit are meant to refuse.

core.register_action("name_conversation", { "http-req" }, function(txn)
  local text = conversation_of(txn)
  if text then txn:set_var("txn.conversation", txn.c:xxh64(text)) end
end)

core.register_action("route", { "http-req" }, function(txn)
  local last, has_arrived = replay.end_attempt(txn)
  if last and has_arrived then
    engines.await_check(last) -- A dead one is then taken out.
  elseif last then
    engines.mark_down(last)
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

-- vLLM answers for a dead core as it does for a bad request, so only its /health tells the two apart.
core.register_action("judge", { "http-res" }, function(txn)
  local engine, status = txn:get_priv(), txn.f:status()
  local start = events.are_sent(txn) and txn.sf:res_body()
  if start == "" then return txn:set_var("txn.is_lost", true) end
  local has_failed = status >= 500 or (start and events.have_error("\n" .. start))
  if has_failed then
    txn:set_var("txn.is_lost", true) -- This stands if the request is cut meanwhile, which ends the action.
    if not engines.is_alive(engine) then return end
    txn:unset_var("txn.is_lost")
  end
  replay.answered(txn)
  if UNCOUNTED[status] then return end
  if has_failed or status >= 400 then
    engine.errors = engine.errors + 1
    balance.forget(txn)
  elseif txn.sf:method() == "POST" then
    engine.served = engine.served + 1
  end
end)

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
