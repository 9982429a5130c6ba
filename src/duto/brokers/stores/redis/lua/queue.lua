-- Moving a pipe's messages between states.

local Queue = {}

local function due_after(delay)
  return delay > 0 and math.ceil((now + delay) * 1000) or nil
end

-- Make messages wait. `dues` has the millisecond for each ticket that is delayed.
function Queue.place(pipe, tickets, dues)
  local behind = Order.behind(pipe, tickets)
  local ready, ready_length, delayed, held, held_dues = {}, 0, {}, {}, {}
  for i = 1, #tickets do
    local ticket = tickets[i]
    local due = dues[ticket]
    if behind[ticket] then
      append_pair(held, '0', place_by_arrival(ticket))
      if due then append_pair(held_dues, ticket, sortable(due)) end
    elseif due then
      append_pair(delayed, '0', place_by_due(ticket, due))
    else
      ready[ready_length + 1], ready[ready_length + 2] = '0', ticket
      ready_length = ready_length + 2
    end
  end
  write_all('ZADD', pipe.ready, ready)
  write_all('ZADD', pipe.delayed, delayed)
  write_all('ZADD', pipe.held, held)
  write_all('HSET', pipe.dues, held_dues)
  if #tickets > 0 then news[pipe.name] = true end
end

-- Store new records. See Details in requests.py.
function Queue.add(pipe, records, details)
  local tickets, stored, keyed, calls, dues = {}, {}, {}, {}, {}
  local added = 0
  for i = 1, #records do
    local record, detail = records[i], details[i]
    local count = detail.count or 1
    local ticket = new_ticket(detail.priority or DEFAULT_PRIORITY, pipe.sequence + added + 1, count)
    added = added + count
    tickets[i], stored[2 * i - 1], stored[2 * i] = ticket, ticket, record
    if #record > pipe.largest then pipe.largest = #record end
    if detail.delay then dues[ticket] = due_after(detail.delay) end
    if detail.key then append_pair(keyed, ticket, detail.key) end
    if detail.calls then append_pair(calls, ticket, detail.calls) end
  end
  pipe.sequence = pipe.sequence + added
  write('HSET', pipe.state, 'sequence', pipe.sequence, 'largest', pipe.largest)
  write('HINCRBY', pipe.state, 'size', added)
  write_all('HSET', pipe.messages, stored)
  write_all('HSET', pipe.keys, keyed)
  write_all('HSET', pipe.calls, calls)
  if pipe.is_ordered then Order.enter(pipe, keyed) end
  Queue.place(pipe, tickets, dues)
end

-- Place afresh those of the tickets that are held.
function Queue.unhold(pipe, tickets)
  local freed, dues = {}, {}
  for _, ticket in ipairs(tickets) do
    if write('ZREM', pipe.held, place_by_arrival(ticket)) == 1 then freed[#freed + 1] = ticket end
  end
  for i, due in ipairs(read_fields(pipe.dues, freed)) do
    if due then dues[freed[i]] = tonumber(due, 16) end
  end
  write_all('HDEL', pipe.dues, freed)
  Queue.place(pipe, freed, dues)
end

-- Forget messages that have left their state. Returns the groups whose joins they called.
function Queue.forget(pipe, tickets)
  local called = {}
  if #tickets == 0 then return called end
  write('HINCRBY', pipe.state, 'size', -count_all(tickets))
  write_all('HDEL', pipe.messages, tickets)
  if call('EXISTS', side_hashes(pipe)) > 0 then
    for _, group in ipairs(read_fields(pipe.calls, tickets)) do
      if group then called[#called + 1] = group end
    end
    if pipe.is_ordered then Queue.unhold(pipe, Order.leave(pipe, tickets)) end
    for _, hash in ipairs({ side_hashes(pipe) }) do
      if call('EXISTS', hash) == 1 then write_all('HDEL', hash, tickets) end
    end
  end
  news[pipe.name] = true
  return called
end

-- Put the first ready records, which these tickets name, in flight.
function Queue.take_off(pipe, lease, tickets)
  local places, lead = {}, lead_of(lease)
  for i = 1, #tickets do places[2 * i - 1], places[2 * i] = '0', lead .. tickets[i] end
  write('ZREMRANGEBYRANK', pipe.ready, 0, #tickets - 1)
  write_all('ZADD', pipe.in_flight, places)
  write('HINCRBY', pipe.state, 'in_flight', count_all(tickets))
end

local function land(pipe, lead, tickets)
  if #tickets == 0 then return end
  local places = {}
  for i = 1, #tickets do places[i] = lead .. tickets[i] end
  write_all('ZREM', pipe.in_flight, places)
  write('HINCRBY', pipe.state, 'in_flight', -count_all(tickets))
end

-- As `forget`, for messages in flight. See Receipts in requests.py.
function Queue.finish(pipe, lease, done)
  local lead = lead_of(lease)
  local tickets = Bundles.cover(pipe, pipe.in_flight, lead, done.runs, done.tickets)
  land(pipe, lead, tickets)
  return Queue.forget(pipe, tickets)
end

function Queue.put_back(pipe, lease, returns)
  local lead, tickets, marks, dues = lead_of(lease), {}, {}, {}
  for i, returned in ipairs(returns) do
    local ticket = Bundles.single(pipe, pipe.in_flight, lead, returned.receipt)
    tickets[i], dues[ticket] = ticket, due_after(returned.delay)
    append_pair(marks, ticket, cmsgpack.pack(returned.marks))
  end
  land(pipe, lead, tickets)
  write_all('HSET', pipe.marks, marks)
  Queue.place(pipe, tickets, dues)
end

function Queue.bury(pipe, lease, deaths)
  local lead, tickets = lead_of(lease), {}
  for i, death in ipairs(deaths) do
    tickets[i] = Bundles.single(pipe, pipe.in_flight, lead, death.receipt)
    death.receipt, death.died_at = nil, now
    write('ZADD', pipe.dead, 0, place_by_arrival(tickets[i]))
    write('HSET', pipe.deaths, tickets[i], cmsgpack.pack(death))
    news[pipe.name] = true
  end
  land(pipe, lead, tickets)
end

local function held_by(pipe, lead)
  local tickets = call('ZRANGEBYLEX', pipe.in_flight, '[' .. lead, '(' .. lead .. '~')
  for i, place in ipairs(tickets) do tickets[i] = ticket_at(place) end
  return tickets
end

local function strike(pipe, lead)
  for _, ticket in ipairs(held_by(pipe, lead)) do
    for offset = 1, count_of(ticket) - 1 do
      Bundles.cut(pipe, pipe.in_flight, lead, sequence_of(ticket) + offset)
    end
  end
  local tickets, struck = held_by(pipe, lead), {}
  for i, packed in ipairs(read_fields(pipe.marks, tickets)) do
    local marks = { attempts = 0, strikes = 0, alone = false }
    if packed then marks = cmsgpack.unpack(packed) end
    marks.strikes = marks.strikes + 1
    append_pair(struck, tickets[i], cmsgpack.pack(marks))
  end
  write_all('HSET', pipe.marks, struck)
end

-- Take back all that a lease holds.
function Queue.release(pipe, lease, with_strike)
  local lead = lead_of(lease)
  if with_strike then strike(pipe, lead) end
  local tickets = held_by(pipe, lead)
  land(pipe, lead, tickets)
  Queue.place(pipe, tickets, {})
end

function Queue.wake_due(pipe)
  -- In bites, so that a million falling due at once block the server for no long time.
  local places = call('ZRANGEBYLEX', pipe.delayed, '-', DUE_BY_NOW, 'LIMIT', 0, 10 * BITE)
  if #places == 0 then return end
  local ready = {}
  for _, place in ipairs(places) do append_pair(ready, '0', ticket_at(place)) end
  write('ZREMRANGEBYRANK', pipe.delayed, 0, #places - 1)
  write_all('ZADD', pipe.ready, ready)
end

function Queue.set_ordered(pipe, is_ordered)
  if pipe.is_ordered == is_ordered then return end
  pipe.is_ordered = is_ordered
  write('HSET', pipe.state, 'ordered', is_ordered and 1 or 0)
  if not is_ordered then
    local tickets = {}
    for i, place in ipairs(call('ZRANGE', pipe.held, 0, -1)) do tickets[i] = ticket_at(place) end
    write('UNLINK', pipe.order)
    Queue.unhold(pipe, tickets)
  elseif call('EXISTS', pipe.keys) == 1 then
    Order.enter(pipe, call('HGETALL', pipe.keys))
    local tickets, dues = call('ZRANGE', pipe.ready, 0, -1), {}
    for _, place in ipairs(call('ZRANGE', pipe.delayed, 0, -1)) do
      tickets[#tickets + 1] = ticket_at(place)
      dues[ticket_at(place)] = due_at(place)
    end
    write('UNLINK', pipe.ready, pipe.delayed)
    Queue.place(pipe, tickets, dues)
  end
end
