-- Handing ready messages to a lease. See Handout in results.py for what a claim gives.

local Claims = {}

local function read_if_any(key, tickets)
  return call('EXISTS', key) == 1 and read_fields(key, tickets) or {}
end

local function new_handout(pipe)
  return { pipe = pipe.name, tickets = {}, marks = {}, parts = {}, keys = {} }
end

-- Attach a record, and the parts of the group that it calls, if any. Returns their size.
local function give(handout, pipe, ticket, record, marks, group)
  local i, bytes, parts = #handout.tickets + 1, attach_record(record), group and Groups.parts(group)
  handout.tickets[i], handout.marks[i], handout.parts[i] = ticket, marks, parts and #parts or false
  if count_of(ticket) > 1 then table.insert(handout.keys, call('HGET', pipe.keys, ticket)) end
  for n = 1, parts and #parts or 0 do bytes = bytes + attach_record(parts[n]) end
  return bytes
end

-- Cut off the `wanted` messages that fill a claim. See `is_small_claim` in model/bundle.py.
local function cut_for_claim(pipe, whole, wanted, limit)
  local step = SMALL_CLAIM_RATIO * limit <= count_of(whole) and limit or count_of(whole)
  return Bundles.cut(pipe, pipe.ready, '', whole, function(position)
    return position >= wanted and (position - wanted) % step == 0
  end)
end

-- Fill a handout with the first ready records. Returns how many messages they have.
local function fill(handout, pipe, limit, is_runner)
  local taken, bytes, first_strikes = 0, 0, nil
  while true do
    local given, most = #handout.tickets, math.min(limit - taken, Pipes.page_length(pipe))
    local tickets = Bundles.trim(call('ZRANGE', pipe.ready, given, given + most - 1), limit - taken)
    if #tickets == 0 then return taken end
    local records = read_fields(pipe.messages, tickets)
    local all_marks, calls = read_if_any(pipe.marks, tickets), read_if_any(pipe.calls, tickets)
    for i, ticket in ipairs(tickets) do
      local record, marks = records[i], all_marks[i] and cmsgpack.unpack(all_marks[i]) or false
      local strikes = is_runner and marks and marks.strikes or 0
      first_strikes = first_strikes or strikes
      if strikes ~= first_strikes then return taken end
      if strikes > 0 then
        limit = math.min(limit, SUSPECT_LIMITS[math.min(strikes, #SUSPECT_LIMITS)])
      end
      local count = count_of(ticket)
      if count > limit - taken then
        count = limit - taken
        ticket, record = cut_for_claim(pipe, ticket, count, limit)
      end
      taken, bytes = taken + count, bytes + give(handout, pipe, ticket, record, marks, calls[i])
      if taken == limit or bytes > CLAIM_BYTES then return taken end
    end
    if #tickets < most then return taken end
  end
end

-- How many more messages this lease may hold, if all together may make so many calls.
local function room_in_slots(pipe, lease, calls, call_size)
  local held, own, room = {}, sortable(lease.number), calls * call_size
  for _, place in ipairs(call('ZRANGE', pipe.in_flight, 0, -1)) do
    local lead = place:sub(1, #own)
    held[lead] = (held[lead] or 0) + count_of(place)
  end
  for lead, count in pairs(held) do
    room = room - (lead == own and count or math.ceil(count / call_size) * call_size)
  end
  return math.max(0, room)
end

function Claims.take(claim, lease)
  local pipe, wanted = Pipes.use(claim.pipe), claim.limit
  if claim.calls then
    wanted = math.min(wanted, room_in_slots(pipe, lease, claim.calls, claim.call_size))
  end
  local limit, spent_until = wanted, nil
  if claim.rate then
    -- Unused allowance is kept for a moment only, so a late round loses none of it.
    spent_until = tonumber(call('HGET', pipe.state, 'rate_spent_until')) or 0
    spent_until = math.max(spent_until, now - RATE_BURST_SECONDS)
    limit = math.min(limit, math.max(0, math.floor((now - spent_until) * claim.rate) + 1))
  end
  local handout, taken = new_handout(pipe), 0
  if not pipe.is_empty then
    Queue.wake_due(pipe)
    if limit > 0 then taken = fill(handout, pipe, limit, lease.is_runner) end
  end
  Queue.lend(pipe, lease, handout.tickets)
  if claim.rate and taken > 0 then
    spent_until = spent_until + taken / claim.rate
    write('HSET', pipe.state, 'rate_spent_until', string.format('%.17g', spent_until))
  end
  if taken < limit then
    local soonest = not pipe.is_empty and call('ZRANGE', pipe.delayed, 0, 0)[1]
    if soonest then handout.ready_in = math.max(0, due_at(soonest) / 1000 - now) end
  elseif limit < wanted then
    handout.ready_in = math.max(0, spent_until - now)
  end
  return handout
end

-- What is kept of a handout, in case its answer is lost.
function Claims.summary(handout)
  return { pipe = handout.pipe, tickets = handout.tickets, ready_in = handout.ready_in }
end

function Claims.give_again(summary, lease)
  local pipe = Pipes.open(summary.pipe)
  local handout = new_handout(pipe)
  -- By their numbers, since turning order on may have cut the bundles.
  local runs = map(summary.tickets, function(ticket)
    local first = sequence_of(ticket)
    return { priority = priority_of(ticket), first = first, beyond = first + count_of(ticket) }
  end)
  local tickets = Bundles.tickets(pipe.in_flight, sortable(lease.number), { runs = runs })
  for _, ticket in ipairs(tickets) do
    local record, group = call('HGET', pipe.messages, ticket), call('HGET', pipe.calls, ticket)
    give(handout, pipe, ticket, record, read_packed(pipe.marks, ticket), group)
  end
  handout.ready_in = summary.ready_in
  return handout
end
