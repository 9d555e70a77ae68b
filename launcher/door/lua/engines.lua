-- The engines that the keeper has admitted, and whether each is alive.
-- HAProxy's own checks cannot do this: they take an engine out for any 5xx, which one client can cause at will.

local now = require("common").now

local ROUTER_HEALTH = os.getenv("DOOR_ROUTER_HEALTH")
-- A router lives on when an engine behind it dies. Its supervisor needs this long to notice, and then ends it.
local ROUTER_LAG_MS = 1000
local HEALTH = "GET " .. (ROUTER_HEALTH or "/health") .. " HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
local POLL_MS, RECHECK_MS = 10, 50
local PATIENCE = 5 -- An engine that takes longer over /health is busy or frozen, and its supervisor tells which.

local engines = { admitted = {} }

local function answers(engine)
  local link = core.tcp()
  link:settimeout(PATIENCE)
  local connect, began = engine.has_tls and link.connect_ssl or link.connect, now()
  local is_alive = false
  if connect(link, engine.host, engine.port) and link:send(HEALTH) then
    local status = (link:receive("*l") or ""):match("^HTTP/%S+ (%d)")
    is_alive = status and status ~= "5" or not status and now() - began > PATIENCE * 0.9
  end
  link:close()
  return is_alive
end

-- One task asks for all the requests that want to know, and goes on until a dead engine is back or withdrawn.
local function check(engine)
  engine.wanted_at = now()
  if engine.is_checked then return end
  engine.is_checked = true
  core.register_task(function()
    while engines.admitted[engine.name] == engine and (engine.down_since or engine.checked_at < engine.wanted_at) do
      local began = now()
      local has_run, is_alive = pcall(answers, engine)
      engine.checked_at = began
      engine.down_since = not (has_run and is_alive) and (engine.down_since or began) or nil
      core.msleep(engine.down_since and RECHECK_MS or POLL_MS)
    end
    engine.is_checked = false
  end)
end

-- Only a check that begins after this call counts, since the engine may have died just now. One that is withdrawn
-- meanwhile is given up at once: some versions of HAProxy try a refused connection again for three seconds.
function engines.is_serving(engine)
  if ROUTER_HEALTH then core.msleep(ROUTER_LAG_MS) end
  local since = now()
  check(engine)
  while engines.admitted[engine.name] == engine and not engine.down_since do
    if engine.checked_at >= since then return true end
    core.msleep(POLL_MS)
  end
  return false
end

function engines.mark_down(engine)
  engine.down_since = engine.down_since or now()
  check(engine)
end

-- An engine of a higher rank gets requests only while none of a lower rank is up.
function engines.admit(name, host, port, has_tls, rank)
  if not engines.admitted[name] then
    engines.admitted[name] = {
      name = name, host = host, port = port, has_tls = has_tls, checked_at = 0, lead = 0, served = 0, errors = 0,
    }
    check(engines.admitted[name])
  end
  engines.admitted[name].rank = rank
end

function engines.usable()
  local found, best = {}, math.huge
  for name, engine in pairs(engines.admitted) do
    if not engine.down_since and engine.rank <= best then
      if engine.rank < best then found, best = {}, engine.rank end
      found[name] = engine
    end
  end
  return found
end

return engines
