-- Handing ready messages to a lease. See Handout in results.py for what a claim gives.

local Claims = {}

local function read_if_any(key, tickets)
  return call('EXISTS', key) == 1 and read_fields(key, tickets) or {}
end

-- Give records until the claim is full. `next_tickets(given, wanted)` names some more, after the
-- `given` ones, that have no more than `wanted` messages. Also returns how many messages it gave.
local function hand_out(pipe, limit, is_runner, next_tickets)
  local handout = { pipe = pipe.name, tickets = {}, marks = {}, parts = {} }
  local given, taken, bytes = 0, 0, 0
  while taken < limit do
    local tickets = next_tickets(given, limit - taken)
    if #tickets == 0 then break end
    local records = read_fields(pipe.messages, tickets)
    local all_marks, calls = read_if_any(pipe.marks, tickets), read_if_any(pipe.calls, tickets)
    for i = 1, #tickets do
      local marks = all_marks[i] and cmsgpack.unpack(all_marks[i])
      local goes_alone = is_runner and marks and marks.strikes > 0
      if goes_alone and taken > 0 then return handout, taken end
      if marks then table.insert(handout.marks, { taken, marks }) end
      Blobs.give(records[i])
      bytes = bytes + #records[i]
      if calls[i] then
        local parts = Groups.parts(calls[i])
        table.insert(handout.parts, { given, #parts })
        for _, part in ipairs(parts) do
          Blobs.give(part)
          bytes = bytes + #part
        end
      end
      given, taken = given + 1, taken + count_of(tickets[i])
      handout.tickets[given] = tickets[i]
      if goes_alone or bytes > CLAIM_BYTES then return handout, taken end
    end
  end
  return handout, taken
end

local function take_ready(pipe, limit, lease)
  Queue.wake_due(pipe)
  local handout, taken = hand_out(pipe, limit, lease.is_runner, function(given, wanted)
    local most = math.min(wanted, Pipes.bite(pipe))
    local tickets = call('ZRANGE', pipe.ready, given, given + most - 1)
    local excess = Bundles.trim(tickets, wanted) - wanted
    if excess > 0 then
      local first, kept = sequence_of(tickets[#tickets]), count_of(tickets[#tickets]) - excess
      Bundles.cut(pipe, pipe.ready, '', first + kept)
      tickets[#tickets] = new_ticket(DEFAULT_PRIORITY, first, kept)
    end
    return tickets
  end)
  if taken > 0 then
    Queue.take_off(pipe, lease, handout.tickets)
    lease.pipes[pipe.name] = true
  end
  return handout, taken
end

function Claims.take(claim, lease)
  local pipe, limit, spent_until = Pipes.use(claim.pipe), claim.limit, nil
  if claim.rate then
    -- Unused allowance is kept for a moment only, so a late round loses none of it.
    spent_until = tonumber(call('HGET', pipe.state, 'rate_spent_until')) or 0
    spent_until = math.max(spent_until, now - RATE_BURST_SECONDS)
    limit = math.min(limit, math.max(0, math.floor((now - spent_until) * claim.rate) + 1))
  end
  local handout, taken = take_ready(pipe, limit, lease)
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
function Claims.take_again(earlier, lease)
  local pipe, tickets = Pipes.open(earlier.pipe), earlier.tickets
  local handout = hand_out(pipe, count_all(tickets), lease.is_runner, function(given)
    return { unpack(tickets, given + 1, math.min(#tickets, given + BITE)) }
  end)
  handout.ready_in = earlier.ready_in
  return handout
end
