-- Moving a pipe's messages between states.

local Queue = {}

local function due_after(delay)
  return delay and delay > 0 and math.ceil((now + delay) * 1000) or nil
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
  has_news = has_news or #tickets > 0
end

-- Store new messages. `details` is false for a plain one; see Details in requests.py.
function Queue.add(pipe, records, details)
  local tickets, stored, keyed, calls, dues = {}, {}, {}, {}, {}
  local sequence, largest = pipe.sequence, pipe.largest
  for i = 1, #records do
    local record, detail = records[i], details[i]
    local ticket = new_ticket(detail and detail.priority or DEFAULT_PRIORITY, sequence + i)
    tickets[i], stored[2 * i - 1], stored[2 * i] = ticket, ticket, record
    if #record > largest then largest = #record end
    if detail then
      dues[ticket] = due_after(detail.delay)
      if detail.key then append_pair(keyed, ticket, detail.key) end
      if detail.calls then append_pair(calls, ticket, detail.calls) end
    end
  end
  pipe.sequence, pipe.largest = sequence + #records, largest
  write('HSET', pipe.state, 'sequence', pipe.sequence, 'largest', largest)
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
  if call('EXISTS', pipe.calls) == 1 then
    for _, group in ipairs(read_fields(pipe.calls, tickets)) do
      if group then called[#called + 1] = group end
    end
  end
  if pipe.is_ordered then Queue.unhold(pipe, Order.leave(pipe, tickets)) end
  for _, hash in ipairs({ 'messages', 'marks', 'keys', 'dues', 'calls', 'deaths' }) do
    if call('EXISTS', pipe[hash]) == 1 then write_all('HDEL', pipe[hash], tickets) end
  end
  has_news = has_news or #tickets > 0
  return called
end

function Queue.put_back(pipe, returns)
  local tickets, marks, dues = {}, {}, {}
  for i, returned in ipairs(returns) do
    tickets[i] = returned.ticket
    dues[returned.ticket] = due_after(returned.delay)
    append_pair(marks, returned.ticket, cmsgpack.pack(returned.marks))
  end
  write_all('ZREM', pipe.in_flight, tickets)
  write_all('HSET', pipe.marks, marks)
  Queue.place(pipe, tickets, dues)
end

function Queue.bury(pipe, deaths)
  for _, death in ipairs(deaths) do
    local ticket = death.ticket
    death.ticket, death.died_at = nil, now
    write('ZREM', pipe.in_flight, ticket)
    write('ZADD', pipe.dead, 0, place_by_arrival(ticket))
    write('HSET', pipe.deaths, ticket, cmsgpack.pack(death))
    has_news = true
  end
end

-- Take back all that a lease holds.
function Queue.release(pipe, lease_number, with_strike)
  local tickets = call('ZRANGEBYSCORE', pipe.in_flight, lease_number, lease_number)
  write_all('ZREM', pipe.in_flight, tickets)
  if with_strike then
    local struck = {}
    for i, packed in ipairs(read_fields(pipe.marks, tickets)) do
      local marks = { attempts = 0, strikes = 0, alone = false }
      if packed then marks = cmsgpack.unpack(packed) end
      marks.strikes = marks.strikes + 1
      append_pair(struck, tickets[i], cmsgpack.pack(marks))
    end
    write_all('HSET', pipe.marks, struck)
  end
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
