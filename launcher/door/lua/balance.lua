-- Which engine a request goes to. A new conversation goes where the load is least, and later turns follow it.

local common = require("common")

local REMEMBERED = 50000 -- The prefix caches of many replicas hold fewer conversations than this.
-- A conversation leaves its engine when that has more than FACTOR times the least load, plus SLACK.
local FACTOR, SLACK = 1.5, 8
-- A key with CROWD requests in flight is no single conversation. For a while, it is balanced by load alone.
local CROWD, CROWDED_FOR = 3, 10
-- An engine's lead is how many more were placed on it than its share. It counts for a new conversation, since the
-- load misses those that are between two turns. For other requests it only breaks a tie.
local LONGEST_LEAD, LEAD_WEIGHT, TIE_BREAK = 3, 0.5, 0.01
local HANDOVER = "affinity"

local balance = {}
local homes, crowded_until = common.recent(REMEMBERED), common.recent(1000)

-- Choose by load, and by each engine's lead with this weight. The leads are then brought up to date.
local function place(usable, loads, weight)
  local best, best_score, count = nil, math.huge, 0
  for name, engine in pairs(usable) do
    local score = loads[name] + weight * engine.lead
    if score < best_score then best, best_score = engine, score end
    count = count + 1
  end
  for _, engine in pairs(usable) do
    local lead = engine.lead + (engine == best and 1 or 0) - 1 / count
    engine.lead = math.max(-LONGEST_LEAD, math.min(LONGEST_LEAD, lead))
  end
  return best
end

local function is_crowded(txn, key)
  if txn.f:sc_conn_cur(1) >= CROWD then crowded_until.set(key, common.now() + CROWDED_FOR) end
  return common.now() < (crowded_until.get(key) or 0)
end

function balance.choose(txn, usable)
  local key, loads, least = txn:get_var("txn.conversation"), {}, math.huge
  local has_failed = key and homes.get(key) == false
  for name in pairs(usable) do
    loads[name] = has_failed and 0 or txn.f:srv_conn("engines/" .. name)
    least = math.min(least, loads[name])
  end
  local is_conversation = key and not is_crowded(txn, key)
  local home = is_conversation and usable[homes.get(key)]
  local stays = home and loads[home.name] <= FACTOR * least + SLACK
  local chosen = stays and home or place(usable, loads, is_conversation and LEAD_WEIGHT or TIE_BREAK)
  if key then homes.set(key, chosen.name) end
  return chosen
end

-- A client that keeps failing then meets the engines in turn, and so makes none look worse than the others.
function balance.forget(txn)
  local key = txn:get_var("txn.conversation")
  if key then homes.set(key, false) end
end

-- The caches outlast HAProxy, so its successor reads where the conversations are. The file has only hashes.
function balance.hand_over()
  local file = io.open(HANDOVER, "w")
  if not file then return end
  homes.each(function(key, name) file:write(key, " ", name or "-", "\n") end)
  file:close()
end

local file = io.open(HANDOVER)
if file then
  for key, name in file:read("a"):gmatch("(%S+) (%S+)\n") do homes.set(tonumber(key), name) end
  file:close()
  os.remove(HANDOVER)
end

return balance
