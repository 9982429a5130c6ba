-- Commands that look at a pipe, and those with which an operator changes it.

function commands.depths()
  return map(request.pipes, Pipes.depth)
end

function commands.tallies()
  return map(call('SMEMBERS', PIPES), function(name)
    local state = prefix .. 'pipe:' .. name .. ':state'
    local totals = call('HMGET', state, 'processed', 'dropped', 'failed')
    return { name, map(totals, function(total) return tonumber(total) or 0 end) }
  end)
end

-- The next records of one of a pipe's sets, in its order.
function commands.page()
  local pipe = Pipes.open(request.pipe)
  local set, from = pipe[request.set], request.after and '(' .. request.after or '-'
  if request.after == 'due' then from = DUE_BY_NOW end
  local to = request.before == 'due' and DUE_BY_NOW or request.before
  local places = call('ZRANGEBYLEX', set, from, to, 'LIMIT', 0, Pipes.page_length(pipe))
  places = Bundles.trim(places, BATCH)
  local tickets, last = map(places, ticket_at), places[#places]
  map(read_fields(pipe.messages, tickets), attach_record)
  if last and count_of(last) > 1 then
    -- Past all of the bundle's messages, even if it is cut before the next page.
    local lead, ticket = last:sub(1, -TICKET_LENGTH - 1), ticket_at(last)
    last = lead .. new_ticket(priority_of(ticket), sequence_of(ticket) + count_of(ticket), 0)
  end
  local deaths = set == pipe.dead and read_fields(pipe.deaths, tickets) or {}
  return { places = places, last = last, deaths = map(deaths, cmsgpack.unpack) }
end

-- Remove those messages of a page that are still where it saw them.
function commands.remove()
  local pipe = Pipes.open(request.pipe)
  local tickets = {}
  Bundles.isolate(pipe, pipe.ready, '', request.runs)
  for _, run in ipairs(request.runs) do
    local found = Bundles.tickets(pipe.ready, '', { runs = { run } })
    for _, ticket in ipairs(found) do tickets[#tickets + 1] = ticket end
    for _, id in ipairs(#found > 0 and run.groups or {}) do Groups.discard(id, count_all(found)) end
  end
  write_all('ZREM', pipe.ready, tickets)
  for _, message in ipairs(request.messages) do
    if write('ZREM', pipe[request.set], message.place) == 1 then
      tickets[#tickets + 1] = ticket_at(message.place)
      map(message.groups, Groups.discard)
      if message.dedupe then Intake.release_dedupe(pipe.name, message.dedupe, message.id) end
    end
  end
  Jobs.forget_deaths(pipe, tickets)
  map(Queue.forget(pipe, tickets), Groups.drop)
  return count_all(tickets)
end

-- Replace the records of those messages that are still held, or still dead.
function commands.rewrite()
  local pipe = Pipes.open(request.pipe)
  for place, record in pairs(request.records) do
    local ticket = ticket_at(place)
    if call('ZSCORE', pipe[request.set], place_by_arrival(ticket)) then
      write('HSET', pipe.messages, ticket, record)
    end
  end
end

-- Queue again those dead letters of a page that are still dead.
function commands.revive()
  local pipe, tickets = Pipes.open(request.pipe), {}
  for _, place in ipairs(request.places) do
    if write('ZREM', pipe.dead, place) == 1 then tickets[#tickets + 1] = ticket_at(place) end
  end
  Jobs.forget_deaths(pipe, tickets)
  write_all('HDEL', pipe.deaths, tickets)
  write_all('HDEL', pipe.marks, tickets)
  Queue.place(pipe, tickets, {})
  return #tickets
end
