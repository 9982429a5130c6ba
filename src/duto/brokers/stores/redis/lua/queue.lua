-- Moving a pipe's messages between states.

local Queue = {}

local function due_after(delay)
  return delay and delay > 0 and math.ceil((now + delay) * 1000)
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
  add_places(pipe.ready, ready)
  add_places(pipe.delayed, delayed)
  add_places(pipe.held, held)
  write_all('HSET', pipe.dues, held_dues)
  news[pipe.name] = true
end

-- Make messages wait. `dues` has the millisecond for each ticket that is delayed.
function Queue.place(pipe, tickets, dues)
  place_all(pipe, tickets, dues, pipe.is_ordered and Order.behind(pipe, tickets) or {})
end

-- Store new records. See Addition in requests.py.
function Queue.add(pipe, additions)
  local tickets, stored, keys, calls, dues, added = {}, {}, {}, {}, {}, 0
  for i, new in ipairs(additions) do
    local count = new.count or 1
    local ticket = new_ticket(new.priority or DEFAULT_PRIORITY, pipe.sequence + added + 1, count)
    added = added + count
    tickets[i], stored[2 * i - 1], stored[2 * i] = ticket, ticket, new.record
    if #new.record > pipe.largest then pipe.largest = #new.record end
    if new.delay then dues[ticket] = due_after(new.delay) end
    if new.key then append_pair(keys, ticket, new.key) end
    if new.calls then append_pair(calls, ticket, new.calls) end
  end
  pipe.sequence, pipe.is_empty = pipe.sequence + added, false
  write('HSET', pipe.state, 'sequence', pipe.sequence, 'largest', pipe.largest)
  write('HINCRBY', pipe.state, 'size', added)
  write_all('HSET', pipe.messages, stored)
  write_all('HSET', pipe.keys, keys)
  write_all('HSET', pipe.calls, calls)
  if pipe.is_ordered then Order.enter(pipe, tickets) end
  Queue.place(pipe, tickets, dues)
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

-- Give a lease the first ready records, which these tickets name.
function Queue.lend(pipe, lease, tickets)
  if #tickets == 0 then return end
  write('ZREMRANGEBYRANK', pipe.ready, 0, #tickets - 1)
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

function Queue.wake_due(pipe)
  -- Not all at once, so that a million falling due together block the server for no long time.
  local places = call('ZRANGEBYLEX', pipe.delayed, '-', DUE_BY_NOW, 'LIMIT', 0, 10 * BATCH)
  if #places == 0 then return end
  write('ZREMRANGEBYRANK', pipe.delayed, 0, #places - 1)
  add_places(pipe.ready, map(places, ticket_at))
end

-- Each message with a key is to wait for its own turn.
local function cut_keyed_bundles(pipe)
  for _, set in ipairs({ pipe.ready, pipe.in_flight }) do
    for _, place in ipairs(call('ZRANGE', set, 0, -1)) do
      local lead, ticket = place:sub(1, -TICKET_LENGTH - 1), ticket_at(place)
      if count_of(ticket) > 1 and call('HEXISTS', pipe.keys, ticket) == 1 then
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
    cut_keyed_bundles(pipe)
    Order.enter(pipe, call('HKEYS', pipe.keys))
    local tickets, dues = call('ZRANGE', pipe.ready, 0, -1), {}
    for _, place in ipairs(call('ZRANGE', pipe.delayed, 0, -1)) do
      tickets[#tickets + 1] = ticket_at(place)
      dues[ticket_at(place)] = due_at(place)
    end
    write('UNLINK', pipe.ready, pipe.delayed)
    Queue.place(pipe, tickets, dues)
  end
end
