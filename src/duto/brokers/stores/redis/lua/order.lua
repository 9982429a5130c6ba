-- Order by key. In an ordered pipe, `order` lists each key's messages by arrival, in whatever
-- state they are, and all but the oldest wait in `held`.

local Order = {}

local function entry(key, ticket)
  return key .. '\0' .. place_by_arrival(ticket)
end

function Order.oldest(pipe, key)
  local from, to = '[' .. key .. '\0', '(' .. key .. '\1'
  local first = call('ZRANGEBYLEX', pipe.order, from, to, 'LIMIT', 0, 1)[1]
  return first and ticket_at(first)
end

-- `keyed` alternates tickets and their keys.
function Order.enter(pipe, keyed)
  local entries = {}
  for i = 1, #keyed, 2 do
    entries[i], entries[i + 1] = '0', entry(keyed[i + 1], keyed[i])
  end
  write_all('ZADD', pipe.order, entries)
end

-- Returns the tickets that are now the oldest of their keys.
function Order.leave(pipe, tickets)
  local keys, entries = read_fields(pipe.keys, tickets), {}
  for i, key in ipairs(keys) do
    if key then entries[#entries + 1] = entry(key, tickets[i]) end
  end
  write_all('ZREM', pipe.order, entries)
  local successors, seen = {}, {}
  for _, key in ipairs(keys) do
    if key and not seen[key] then
      seen[key] = true
      successors[#successors + 1] = Order.oldest(pipe, key)
    end
  end
  return successors
end

-- The set of those tickets that are behind another of their key.
function Order.behind(pipe, tickets)
  local behind, oldest = {}, {}
  if not pipe.is_ordered then return behind end
  for i, key in ipairs(read_fields(pipe.keys, tickets)) do
    if key then
      oldest[key] = oldest[key] or Order.oldest(pipe, key)
      behind[tickets[i]] = oldest[key] ~= tickets[i]
    end
  end
  return behind
end
