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

-- Fill a handout with the ready records whose turn it is. The last may cost more than is left of
-- `credit`, which is what the rate allows. Returns how many messages they have, and their cost.
local function fill(handout, pipe, claim, limit, credit, is_runner)
  local taken, spent, bytes, first_strikes, offer, take = 0, 0, 0, nil, nil, nil
  if pipe.is_fair then offer, take = Lanes.dealer(pipe, claim) end
  local function room() return math.min(limit - taken, math.floor(credit - spent) + 1) end
  while room() > 0 do
    local given, most = #handout.tickets, offer and 1 or math.min(room(), Pipes.page_length(pipe))
    local page = offer and { (offer()) } or call('ZRANGE', pipe.ready, given, given + most - 1)
    local tickets = Bundles.trim(page, room())
    if #tickets == 0 then break end
    local records = read_fields(pipe.messages, tickets)
    local all_marks, calls = read_if_any(pipe.marks, tickets), read_if_any(pipe.calls, tickets)
    local costs = (claim.rate or claim.rate_per_key) and read_if_any(pipe.costs, tickets) or {}
    for i, ticket in ipairs(tickets) do
      local record, marks = records[i], all_marks[i] and cmsgpack.unpack(all_marks[i]) or false
      local strikes = is_runner and marks and marks.strikes or 0
      first_strikes = first_strikes or strikes
      if strikes ~= first_strikes then return taken, spent end
      if strikes > 0 then
        limit = math.min(limit, SUSPECT_LIMITS[math.min(strikes, #SUSPECT_LIMITS)])
      end
      local count = count_of(ticket)
      if count > 1 and count > room() then
        count = room()
        ticket, record = cut_for_claim(pipe, ticket, count, taken + count)
      end
      local cost = costs[i] and tonumber(costs[i]) or count
      if take then take(ticket, cost) end
      taken, spent = taken + count, spent + cost
      bytes = bytes + give(handout, pipe, ticket, record, marks, calls[i])
      if taken == limit or spent > credit or bytes > CLAIM_BYTES then return taken, spent end
    end
    if #tickets < most and #tickets == #page then break end
  end
  return taken, spent
end

-- When a delay ends, or a key's rate allows more.
local function next_due(pipe)
  local delayed = not pipe.is_empty and call('ZRANGE', pipe.delayed, 0, 0)[1]
  local rested_at = pipe.is_fair and Lanes.rested_at(pipe)
  return delayed and math.min(due_at(delayed) / 1000, rested_at or math.huge) or rested_at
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
  local credit, spent_until = math.huge, nil
  if claim.rate then
    -- Unused allowance is kept for a moment only, so a late round loses none of it.
    spent_until = tonumber(call('HGET', pipe.state, 'rate_spent_until')) or 0
    spent_until = math.max(spent_until, now - RATE_BURST_SECONDS)
    credit = (now - spent_until) * claim.rate
  end
  local handout, taken, spent = new_handout(pipe), 0, 0
  if not pipe.is_empty then Queue.wake_due(pipe) end
  if pipe.is_fair then Lanes.wake(pipe) end
  if not pipe.is_empty then
    taken, spent = fill(handout, pipe, claim, wanted, credit, lease.is_runner)
  end
  Queue.lend(pipe, lease, handout.tickets)
  if claim.rate and taken > 0 then
    spent_until = spent_until + spent / claim.rate
    write('HSET', pipe.state, 'rate_spent_until', string.format('%.17g', spent_until))
  end
  local soonest = taken < wanted and (spent > credit and spent_until or next_due(pipe))
  if soonest then handout.ready_in = math.max(0, soonest - now) end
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
