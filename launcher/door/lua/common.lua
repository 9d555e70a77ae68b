-- What the other modules share.

local common = {}

function common.now()
  local time = core.now()
  return time.sec + time.usec / 1e6
end

-- A map that remembers at least the `size` keys that were set last, and at most twice as many.
function common.recent(size)
  local map, newer, older, count = {}, {}, {}, 0

  function map.get(key)
    local value = newer[key]
    if value == nil then return older[key] end
    return value
  end

  function map.set(key, value)
    if newer[key] == nil then
      if count >= size then newer, older, count = {}, newer, 0 end
      count = count + 1
    end
    newer[key] = value
  end

  -- A key may be visited twice, with its present value last.
  function map.each(visit)
    for key, value in pairs(older) do visit(key, value) end
    for key, value in pairs(newer) do visit(key, value) end
  end

  return map
end

return common
