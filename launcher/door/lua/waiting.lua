-- Holds a request while no engine is up. HAProxy by itself would answer 503 at once.

local engines, now = require("engines"), require("common").now

local POLL_MS = 20 -- In a crowd it is longer, since that would keep HAProxy busy.
local GONE_AFTER = 1.5 -- HAProxy may drop an action without a word, which then stops reporting.
local PLACE_BYTES, MOST_PLACES = 192 * 1024, 6 -- A body takes memory at each stage of its way.

local waiting = {}
local waiters = {}
local waited, waited_seconds, longest_wait = 0, 0, 0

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
  local length = txn.f:req_hdr_val("content-length") or txn.f:req_body_len()
  return math.min(1 + length // PLACE_BYTES, MOST_PLACES, txn:get_var("proc.places"))
end

local function has_left(txn)
  local id = txn:get_var("txn.id")
  return txn.sc:in_table(id, "replay") == "1" and txn.sc:table_conn_cur(id, "replay") == "0"
end

local function is_over(txn)
  return next(engines.usable()) or txn.sf:stopping() == "1"
end

-- Return once an engine is up or this process is retired; or else with the reason for a refusal.
function waiting.hold(txn)
  if is_over(txn) then return nil end
  if waiting.is_refusing then return "down" end
  local began = now()
  local waiter = { seen = began, places = places_for(txn) }
  local ahead, taken = census()
  if taken + waiter.places > txn:get_var("proc.places") then return "full" end
  waited = waited + 1
  local refusal
  while not refusal and not is_over(txn) do
    waiters[waiter] = true
    core.msleep(POLL_MS + math.min(ahead // 2, 500))
    local time = now()
    waited_seconds, longest_wait = waited_seconds + time - waiter.seen, math.max(longest_wait, time - began)
    waiter.seen = time
    if waiting.is_refusing or has_left(txn) then
      refusal = "down"
    elseif (time - began) * 1000 >= txn:get_var("proc.wait") then
      refusal = "late"
    end
  end
  waiters[waiter] = nil
  return refusal
end

-- Return the number waiting now, and the rest since this was last asked.
function waiting.take()
  local figures = { census(), waited, waited_seconds, longest_wait }
  waited, waited_seconds, longest_wait = 0, 0, 0
  return table.unpack(figures)
end

return waiting
