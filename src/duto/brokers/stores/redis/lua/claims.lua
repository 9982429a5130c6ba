-- Handing ready messages to a lease. See Handout in results.py for what a claim gives.

local Claims = {}

local function read_if_any(key, tickets)
  return call('EXISTS', key) == 1 and read_fields(key, tickets) or {}
end

-- Attach a record, and the parts of the group that it calls, if any. Returns their size and count.
local function attach_with_parts(record, group)
  local bytes = attach_record(record)
  if not group then return bytes, false end
  local parts = Groups.parts(group)
  for _, part in ipairs(parts) do bytes = bytes + attach_record(part) end
  return bytes, #parts
end

-- Fill a handout with the first ready records. Returns how many messages they have.
local function fill(handout, pipe, limit, is_runner)
  local given, taken, bytes, first_strikes = 0, 0, 0, nil
  while true do
    local most = math.min(limit - taken, Pipes.page_length(pipe))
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
        ticket, record = Bundles.cut(pipe, pipe.ready, '', ticket, count)
      end
      local size, part_count = attach_with_parts(record, calls[i])
      given, taken, bytes = given + 1, taken + count, bytes + size
      handout.tickets[given], handout.marks[given], handout.parts[given] = ticket, marks, part_count
      if taken == limit or bytes > CLAIM_BYTES then return taken end
    end
  end
end

function Claims.take(claim, lease)
  local pipe, limit, spent_until = Pipes.use(claim.pipe), claim.limit, nil
  if claim.rate then
    -- Unused allowance is kept for a moment only, so a late round loses none of it.
    spent_until = tonumber(call('HGET', pipe.state, 'rate_spent_until')) or 0
    spent_until = math.max(spent_until, now - RATE_BURST_SECONDS)
    limit = math.min(limit, math.max(0, math.floor((now - spent_until) * claim.rate) + 1))
  end
  Queue.wake_due(pipe)
  local handout = { pipe = pipe.name, tickets = {}, marks = {}, parts = {} }
  local taken = limit > 0 and fill(handout, pipe, limit, lease.is_runner) or 0
  Queue.lend(pipe, lease, handout.tickets)
  if claim.rate and taken > 0 then
    spent_until = spent_until + taken / claim.rate
    write('HSET', pipe.state, 'rate_spent_until', string.format('%.17g', spent_until))
  end
  if taken < limit then
    local soonest = call('ZRANGE', pipe.delayed, 0, 0)[1]
    handout.ready_in = soonest and math.max(0, due_at(soonest) / 1000 - now)
  elseif limit < claim.limit then
    handout.ready_in = math.max(0, spent_until - now)
  end
  return handout
end

-- Give once more the claim of a round whose answer was lost.
function Claims.give_again(handout)
  local pipe = Pipes.open(handout.pipe)
  for _, ticket in ipairs(handout.tickets) do
    attach_with_parts(call('HGET', pipe.messages, ticket), call('HGET', pipe.calls, ticket))
  end
  return handout
end
