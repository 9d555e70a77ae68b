-- Recognises an error in a stream, whose status was 200 before anything went wrong.

-- These are OpenAI's form, older vLLM's, and those of the Messages and Responses APIs. A token's text cannot
-- hold one, since JSON escapes its newlines.
local ERRORS = { '\ndata: {"error"', '\ndata: {"object":"error"', '\ndata: {"object": "error"', "\nevent: error",
  "\nevent: response.failed" }

local events = { LONGEST = 32 }

function events.are_sent(txn)
  return txn.sf:res_hdr("content-type"):find("^text/event%-stream") ~= nil
end

-- `text` begins with what came before the new events, which is a newline at the start of a stream.
function events.have_error(text)
  for _, start in ipairs(ERRORS) do
    if text:find(start, 1, true) then return true end
  end
  return false
end

return events
