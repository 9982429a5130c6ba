-- Order by key. In an ordered pipe, `order` lists each key's messages by arrival, in whatever
-- state they are, and all but the oldest wait in `held`.

local Order = {}

-- The places in `order` of those tickets that have a key. Also each ticket's key, or false.
local function places_in_order(pipe, tickets)
  local places, keys = {}, read_fields(pipe.keys, tickets)
  for i, key in ipairs(keys) do
    if key then places[#places + 1] = key .. '\0' .. place_by_arrival(tickets[i]) end
  end
  return places, keys
end

-- Each key's oldest ticket, or false if it has none.
local function oldest_of(pipe, keys)
  local oldest = {}
  for _, key in ipairs(keys) do
    if key and oldest[key] == nil then
      local from, to = '[' .. key .. '\0', '(' .. key .. '\1'
      local first = call('ZRANGEBYLEX', pipe.order, from, to, 'LIMIT', 0, 1)[1]
      oldest[key] = first and ticket_at(first) or false
    end
  end
  return oldest
end

function Order.enter(pipe, tickets)
  add_places(pipe.order, (places_in_order(pipe, tickets)))
end

-- A retry that has arrived anew stays ahead of the rest of its key.
local function leading_place(key, ticket)
  return key .. '\0' .. sortable(0) .. ticket
end

function Order.renumber(pipe, key, old, new)
  write('ZREM', pipe.order, key .. '\0' .. place_by_arrival(old), leading_place(key, old))
  write('ZADD', pipe.order, 0, leading_place(key, new))
end

function Order.is_last(pipe, key, ticket)
  local from, to = '(' .. key .. '\0' .. place_by_arrival(ticket), '(' .. key .. '\1'
  return not call('ZRANGEBYLEX', pipe.order, from, to, 'LIMIT', 0, 1)[1]
end

-- Returns the ticket that is now the oldest of each of their keys.
function Order.leave(pipe, tickets)
  local places, keys = places_in_order(pipe, tickets)
  for i, key in ipairs(keys) do
    if key then places[#places + 1] = leading_place(key, tickets[i]) end
  end
  write_all('ZREM', pipe.order, places)
  return oldest_of(pipe, keys)
end

-- For each ticket, whether it is behind another of its key.
function Order.behind(pipe, tickets)
  local behind, keys = {}, read_fields(pipe.keys, tickets)
  local oldest = oldest_of(pipe, keys)
  for i, key in ipairs(keys) do behind[i] = key and oldest[key] ~= tickets[i] end
  return behind
end
