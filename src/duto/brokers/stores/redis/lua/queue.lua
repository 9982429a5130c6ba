-- Moving a pipe's messages between states.

local Queue = {}

local function due_after(delay)
  return delay and delay > 0 and math.ceil((now + delay) * 1000)
end

local function make_ready(pipe, tickets)
  add_places(pipe.ready, tickets)
  Lanes.set_ready(pipe, tickets, true)
end

-- These messages can no longer be replaced. See debounce.lua.
local function end_debouncing(pipe, tickets)
  if not pipe.debounces then return end
  for i, key in ipairs(read_fields(pipe.keys, tickets)) do
    local entry = key and read_packed(pipe.debounced, key)
    if entry and entry.ticket == tickets[i] then write('HDEL', pipe.debounced, key) end
  end
end

local function place_all(pipe, tickets, dues, behind)
  if #tickets == 0 then return end
  local ready, delayed, held, held_dues = {}, {}, {}, {}
  for i, ticket in ipairs(tickets) do
    local due = dues[ticket]
    if behind[i] then
      held[#held + 1] = place_by_arrival(ticket)
      if due then append_pair(held_dues, ticket, sortable(due)) end
    elseif due then
      delayed[#delayed + 1] = sortable(due) .. ticket
    else
      ready[#ready + 1] = ticket
    end
  end
  make_ready(pipe, ready)
  add_places(pipe.delayed, delayed)
  add_places(pipe.held, held)
  write_all('HSET', pipe.dues, held_dues)
  news[pipe.name] = true
end

-- Make messages wait. `dues` has the millisecond for each ticket that is delayed.
function Queue.place(pipe, tickets, dues)
  place_all(pipe, tickets, dues, pipe.is_ordered and Order.behind(pipe, tickets) or {})
end

-- Store new records, and return their tickets. See Addition in requests.py.
function Queue.add(pipe, additions)
  local tickets, stored, keys, calls, costs, dues, added = {}, {}, {}, {}, {}, {}, 0
  for i, new in ipairs(additions) do
    local count, number = new.count or 1, new.number or pipe.sequence + added + 1
    local ticket = new_ticket(new.priority or DEFAULT_PRIORITY, number, count)
    added = added + count
    tickets[i], stored[2 * i - 1], stored[2 * i] = ticket, ticket, new.record
    if #new.record > pipe.largest then pipe.largest = #new.record end
    if new.delay or new.due then dues[ticket] = new.due or due_after(new.delay) end
    if new.cost and format > 1 then append_pair(costs, ticket, new.cost) end
    if new.key then append_pair(keys, ticket, new.key) end
    if new.calls then append_pair(calls, ticket, new.calls) end
  end
  pipe.sequence, pipe.is_empty = pipe.sequence + added, false
  write('HSET', pipe.state, 'sequence', pipe.sequence, 'largest', pipe.largest)
  write('HINCRBY', pipe.state, 'size', added)
  write_all('HSET', pipe.messages, stored)
  write_all('HSET', pipe.keys, keys)
  write_all('HSET', pipe.calls, calls)
  write_all('HSET', pipe.costs, costs)
  if pipe.is_ordered then Order.enter(pipe, tickets) end
  Lanes.count(pipe, tickets, 'size', 1)
  Queue.place(pipe, tickets, dues)
  return tickets
end

-- Their turn has come: place afresh those of the tickets that are held.
local function unhold(pipe, tickets)
  local freed, dues = {}, {}
  for _, ticket in pairs(tickets) do
    if ticket and write('ZREM', pipe.held, place_by_arrival(ticket)) == 1 then
      freed[#freed + 1] = ticket
    end
  end
  for i, due in ipairs(read_fields(pipe.dues, freed)) do
    dues[freed[i]] = due and tonumber(due, 16)
  end
  write_all('HDEL', pipe.dues, freed)
  place_all(pipe, freed, dues, {})
end

-- Forget messages that have left their state. Returns the groups whose joins they called.
function Queue.forget(pipe, tickets)
  local called = {}
  if #tickets == 0 then return called end
  pipe.is_empty = write('HINCRBY', pipe.state, 'size', -count_all(tickets)) == 0
  write_all('HDEL', pipe.messages, tickets)
  Lanes.set_ready(pipe, tickets, false)
  Lanes.count(pipe, tickets, 'size', -1)
  end_debouncing(pipe, tickets)
  if call('EXISTS', side_hashes(pipe)) > 0 then
    for _, group in ipairs(read_fields(pipe.calls, tickets)) do
      if group then called[#called + 1] = group end
    end
    if pipe.is_ordered then unhold(pipe, Order.leave(pipe, tickets)) end
    for _, hash in ipairs({ side_hashes(pipe) }) do
      if call('EXISTS', hash) == 1 then write_all('HDEL', hash, tickets) end
    end
  end
  news[pipe.name] = true
  return called
end

-- A message in flight is placed behind the number of its lease.
local function places_in_flight(lease, tickets)
  local lead = sortable(lease.number)
  return map(tickets, function(ticket) return lead .. ticket end)
end

-- Give a lease these ready records. Unless the pipe is fair, they are the first.
function Queue.lend(pipe, lease, tickets)
  if #tickets == 0 then return end
  if pipe.is_fair then
    write_all('ZREM', pipe.ready, tickets)
  else
    write('ZREMRANGEBYRANK', pipe.ready, 0, #tickets - 1)
  end
  end_debouncing(pipe, tickets)
  add_places(pipe.in_flight, places_in_flight(lease, tickets))
  write('HINCRBY', pipe.state, 'in_flight', count_all(tickets))
  lease.pipes[pipe.name] = true
end

-- Take messages from a lease, which leaves them in no state. Returns their tickets.
function Queue.take_back(pipe, lease, receipts)
  local tickets = Bundles.tickets(pipe.in_flight, sortable(lease.number), receipts)
  if #tickets > 0 then
    write_all('ZREM', pipe.in_flight, places_in_flight(lease, tickets))
    write('HINCRBY', pipe.state, 'in_flight', -count_all(tickets))
    Lanes.count(pipe, tickets, 'in_flight', -1)
  end
  return tickets
end

-- Put back all that a lease holds.
function Queue.release(pipe, lease, with_strike)
  local lead, struck = sortable(lease.number), {}
  local places = call('ZRANGEBYLEX', pipe.in_flight, '[' .. lead, '(' .. lead .. '~')
  local tickets = Queue.take_back(pipe, lease, { tickets = map(places, ticket_at) })
  for i, packed in ipairs(with_strike and read_fields(pipe.marks, tickets) or {}) do
    local marks = packed and cmsgpack.unpack(packed) or { attempts = 0, strikes = 0, alone = false }
    marks.strikes = marks.strikes + 1
    append_pair(struck, tickets[i], cmsgpack.pack(marks))
  end
  write_all('HSET', pipe.marks, struck)
  Queue.place(pipe, tickets, {})
end

-- Give a retry a ticket behind all others. Returns that, and the size of its record.
local function arrive_anew(pipe, old)
  local new, size = new_ticket(priority_of(old), Pipes.next_number(pipe, 1), 1), 0
  for _, hash in ipairs({ pipe.messages, pipe.marks, pipe.keys, pipe.calls, pipe.costs }) do
    local value = call('HGET', hash, old)
    if value then
      write('HSET', hash, new, value)
      write('HDEL', hash, old)
      if hash == pipe.keys and pipe.is_ordered then Order.renumber(pipe, value, old, new) end
      size = size + #value
    end
  end
  return new, size
end

local function by_due_and_arrival(place)
  return place:sub(1, -TICKET_LENGTH - 1) .. place_by_arrival(ticket_at(place))
end

function Queue.wake_due(pipe)
  -- Not all at once, so that a million falling due together block the server for no long time.
  local places = call('ZRANGEBYLEX', pipe.delayed, '-', DUE_BY_NOW, 'LIMIT', 0, 10 * BATCH)
  if #places == 0 then return end
  local woken, tickets, retries, moved = {}, {}, {}, 0
  -- Only a message that has been claimed has marks.
  for i, marks in ipairs(read_fields(pipe.marks, map(places, ticket_at))) do
    if marks and format > 1 then
      retries[#retries + 1] = by_due_and_arrival(places[i])
    else
      woken[#woken + 1], tickets[#tickets + 1] = places[i], ticket_at(places[i])
    end
  end
  table.sort(retries)
  for _, retry in ipairs(retries) do
    local ticket, size = arrive_anew(pipe, ticket_at(retry))
    woken[#woken + 1], tickets[#tickets + 1] = retry:sub(1, #sortable(0)) .. ticket_at(retry), ticket
    moved = moved + size
    if moved > RENUMBERED_BYTES then break end
  end
  write_all('ZREM', pipe.delayed, woken)
  make_ready(pipe, tickets)
end

-- Each message of the chosen bundles is to wait for its own turn.
local function cut_bundles(pipe, is_chosen)
  for _, set in ipairs({ pipe.ready, pipe.in_flight }) do
    for _, place in ipairs(call('ZRANGE', set, 0, -1)) do
      local lead, ticket = place:sub(1, -TICKET_LENGTH - 1), ticket_at(place)
      if count_of(ticket) > 1 and is_chosen(ticket) then
        Bundles.cut(pipe, set, lead, ticket, function() return true end)
      end
    end
  end
end

function commands.set_ordered()
  local pipe = Pipes.use(request.pipe)
  if pipe.is_ordered == request.ordered then return end
  pipe.is_ordered = request.ordered
  write('HSET', pipe.state, 'ordered', pipe.is_ordered and 1 or 0)
  if not pipe.is_ordered then
    write('UNLINK', pipe.order)
    unhold(pipe, map(call('ZRANGE', pipe.held, 0, -1), ticket_at))
  elseif call('EXISTS', pipe.keys) == 1 then
    cut_bundles(pipe, function(ticket) return call('HEXISTS', pipe.keys, ticket) == 1 end)
    Order.enter(pipe, call('HKEYS', pipe.keys))
    local tickets, dues = call('ZRANGE', pipe.ready, 0, -1), {}
    for _, place in ipairs(call('ZRANGE', pipe.delayed, 0, -1)) do
      tickets[#tickets + 1] = ticket_at(place)
      dues[ticket_at(place)] = due_at(place)
    end
    write('UNLINK', pipe.ready, pipe.delayed)
    Lanes.set_ready(pipe, tickets, false)
    Queue.place(pipe, tickets, dues)
  end
end

function commands.set_fair()
  local pipe = Pipes.open(request.pipe)
  if pipe.is_fair == request.fair then return end
  if format == 1 then refuse('too_old', 'have fair pipes') end
  open_rare_keys(pipe)
  Pipes.use(pipe.name).is_fair = request.fair
  write('HSET', pipe.state, 'fair', pipe.is_fair and 1 or 0)
  write('UNLINK', pipe.lanes, pipe.by_lane, pipe.line, pipe.resting, pipe.empty_lanes)
  news[pipe.name] = true
  if not pipe.is_fair then return end
  cut_bundles(pipe, function() return true end)
  Lanes.count(pipe, call('HKEYS', pipe.messages), 'size', 1)
  Lanes.count(pipe, map(call('ZRANGE', pipe.in_flight, 0, -1), ticket_at), 'in_flight', 1)
  Lanes.set_ready(pipe, call('ZRANGE', pipe.ready, 0, -1), true)
end
