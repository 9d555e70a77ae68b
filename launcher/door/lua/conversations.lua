-- What tells a conversation from others: something that each of its turns sends again.
-- The body is searched and not parsed. Inside a JSON string every quote is escaped, so no text can pass for a key.

local MESSAGE_START = 4096 -- Agents open their first message with a page of boilerplate.
local PROMPT_START = 256 -- A prompt grows with each turn, so its start has to be short.

-- Return where the key is, and where its value begins.
local function find_key(body, name, from)
  while true do
    local first, last = body:find('"' .. name .. '"', from, true)
    if not first then return nil end
    local value = body:match("^%s*:%s*()", last + 1)
    if value then return first, value end
    from = last + 1
  end
end

-- Return the start of a string or a list, and nothing of what follows it.
local function start_of(body, value, length)
  local text = body:sub(value, value + length)
  if text:sub(1, 1) == "[" then return text:sub(1, text:find("[}%d\"]%s*%]")) end
  if text:sub(1, 1) ~= '"' then return nil end
  local at = 0
  repeat at = text:find('["\\]', at + 2) until not at or text:sub(at, at) == '"'
  return at ~= 2 and text:sub(1, at) or nil
end

local function first_user_message(body)
  local previous, role, value = 1, find_key(body, "role", 1)
  while role and not body:find('^"user"', value) do
    previous, role, value = value, find_key(body, "role", value)
  end
  if not role then return nil end
  -- A client that sorts its keys sends the content before the role.
  local opens_message = body:sub(math.max(1, role - 64), role - 1):find("{%s*$")
  local content
  if opens_message or body:find('^"user"%s*,%s*"content"', value) then
    content = select(2, find_key(body, "content", value))
  else
    local key, found = find_key(body, "content", previous)
    while key and key < role do
      content, key, found = found, find_key(body, "content", found)
    end
  end
  return content and start_of(body, content, MESSAGE_START)
end

local function value_of(body, name, length)
  local _, value = find_key(body, name, 1)
  return value and start_of(body, value, length)
end

return function(txn)
  local is_whole = txn.f:req_body_len() >= (txn.f:req_hdr_val("content-length") or 0)
  local body = is_whole and txn.sf:req_body() or ""
  if not body:find("^%s*{") then body = "" end
  local session = txn.sf:req_fhdr("x-session-id")
  return value_of(body, "prompt_cache_key", MESSAGE_START)
    or (session ~= "" and session)
    or first_user_message(body)
    or value_of(body, "prompt", PROMPT_START)
end
