-- The outer tier's filter counts the streams that have an error event. It sees every token, so each thread has its
-- own copy, and none waits for another.

local events = require("events")

local Stream = { id = "error events", flags = filter.FLT_CFG_FL_HTX }
Stream.__index = Stream

function Stream:new()
  return setmetatable({ tail = "\n" }, Stream)
end

function Stream:http_headers(txn, message)
  if message:is_resp() and txn.f:status() < 500 and events.are_sent(txn) then
    filter.register_data_filter(self, message.channel)
  end
end

function Stream:http_payload(txn, message)
  if not self.tail then return end
  local text = self.tail .. (message:body() or "")
  if events.have_error(text) then
    txn.f:sc_inc_gpc0(1)
    self.tail = nil
  else
    self.tail = text:sub(-events.LONGEST)
  end
end

core.register_filter("error_events", Stream, function(class) return class end)
