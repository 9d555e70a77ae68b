-- Whether a request whose engine has died is sent again. It may be what killed the engine.
--
-- A request is sent twice at most. If both engines die, its body is a suspect, as is every other that was there both
-- times. When their clients retry, suspects go on trial one at a time, and are sent only once. One whose engine dies
-- again is refused for a while. So a fatal call costs three crashes however often it is tried, and the rest are served.

local common = require("common")

local SUSPECTED_FOR, BARRED_FOR = 600, 60
local HEAD_START, LONGEST_TRIAL = 2, 60 -- A long reply must not keep the other suspects waiting.
local POLL_MS = 20

local replay = {}
local attempts, suspects, trials = common.recent(20000), common.recent(1000), {}

local function attempt_of(txn)
  return attempts.get(txn:get_var("txn.id"))
end

local function is_suspect(txn)
  local suspect = suspects.get(txn:get_var("txn.body"))
  return suspect and common.now() - suspect.since < SUSPECTED_FOR
end

-- A request that is here again has had no answer. Return what is known of that attempt: its `engine`, whether it
-- `has_arrived` there, and the `error` that came back, if one did.
function replay.end_attempt(txn)
  local attempt = attempt_of(txn)
  if not attempt then return {} end
  local ended = { engine = attempt.engine, has_arrived = attempt.has_arrived, error = attempt.error }
  attempt.error, attempt.has_ended = nil, true
  -- The next suspect must not be sent to an engine that is dying, whose port may still take a connection.
  if trials[attempt] then trials[attempt] = common.now() end
  return ended
end

-- Return whether the error could be kept.
function replay.keep_error(txn, reply)
  local attempt = attempt_of(txn)
  if attempt then attempt.error = reply end
  return attempt ~= nil
end

-- Return why the request is not to be sent, if it is not.
function replay.refusal(txn)
  local body, attempt, time = txn:get_var("txn.body"), attempt_of(txn), common.now()
  if attempt then trials[attempt] = nil end
  local suspect = suspects.get(body)
  if suspect and suspect.is_barred and time - suspect.since < BARRED_FOR then return "fatal" end
  if attempt and attempt.left == 0 then
    suspects.set(body, { since = time, is_barred = attempt.is_sole_suspect })
    return attempt.is_sole_suspect and "fatal" or "lost"
  end
end

-- Return whether it has waited a moment, since another suspect's trial has only just begun.
function replay.waits_its_turn(txn)
  if not is_suspect(txn) then return false end
  for _, began in pairs(trials) do
    if common.now() - began < HEAD_START then
      core.msleep(POLL_MS)
      return true
    end
  end
  return false
end

local function begin_trial(attempt)
  attempt.left, attempt.is_sole_suspect = 1, true
  for other, began in pairs(trials) do
    if common.now() - began > LONGEST_TRIAL then
      trials[other] = nil
    elseif not other.has_ended then
      other.is_sole_suspect, attempt.is_sole_suspect = false, false
    end
  end
  trials[attempt] = common.now()
end

function replay.sent(txn, engine)
  local attempt = attempt_of(txn) or { left = 2 }
  if is_suspect(txn) then begin_trial(attempt) end
  attempt.left, attempt.engine = attempt.left - 1, engine
  attempt.has_arrived, attempt.has_ended = true, false
  attempts.set(txn:get_var("txn.id"), attempt)
end

-- The engine refused the connection, so this attempt has killed nothing.
function replay.never_arrived(txn)
  local attempt = attempt_of(txn)
  if attempt then attempt.left, attempt.has_arrived = attempt.left + 1, false end
end

function replay.answered(txn)
  local body, attempt = txn:get_var("txn.body"), attempt_of(txn)
  if attempt then trials[attempt] = nil end
  if suspects.get(body) then suspects.set(body, false) end
end

return replay
