-- Commands that look at the store, and those with which an operator changes it.

local RECORDS = prefix .. 'records'

function commands.depths()
  local depths = {}
  for i, name in ipairs(request) do depths[i] = Pipes.depth(Pipes.open(name)) end
  return depths
end

-- The next messages of one state, in its order.
function commands.page()
  local pipe = Pipes.open(request.pipe)
  local places = call(
    'ZRANGEBYLEX', pipe[request.state],
    request.after and '(' .. request.after or '-', request.due_only and DUE_BY_NOW or '+',
    'LIMIT', 0, Pipes.bite(pipe)
  )
  Bundles.trim(places, BITE)
  local tickets, deaths = {}, {}
  for i, place in ipairs(places) do tickets[i] = ticket_at(place) end
  for _, record in ipairs(read_fields(pipe.messages, tickets)) do Blobs.give(record) end
  if request.state == 'dead' then
    for i, packed in ipairs(read_fields(pipe.deaths, tickets)) do
      deaths[i] = cmsgpack.unpack(packed)
    end
  end
  local last = places[#places]
  if last and count_of(last) > 1 then
    -- Past all of the bundle's messages, even if it is cut before the next page.
    last = new_ticket(DEFAULT_PRIORITY, sequence_of(last) + count_of(last), 0)
  end
  return { places = places, deaths = deaths, last = last }
end

-- Remove those messages of a page that are still where it saw them.
function commands.remove()
  local pipe = Pipes.open(request.pipe)
  local tickets = Bundles.cover(pipe, pipe.ready, '', request.runs, {})
  write_all('ZREM', pipe.ready, tickets)
  for _, message in ipairs(request.messages) do
    if write('ZREM', pipe[request.state], message.place) == 1 then
      tickets[#tickets + 1] = ticket_at(message.place)
      for _, id in ipairs(message.groups) do Groups.discard(id) end
      if message.dedupe then Intake.release_dedupe(pipe.name, message.dedupe, message.id) end
    end
  end
  for _, id in ipairs(Queue.forget(pipe, tickets)) do Groups.drop(id) end
  return count_all(tickets)
end

-- Queue again those dead letters of a page that are still dead.
function commands.revive()
  local pipe, tickets = Pipes.open(request.pipe), {}
  for _, message in ipairs(request.messages) do
    local ticket, rewritten = ticket_at(message.place), Blobs.take(message.size)
    if write('ZREM', pipe.dead, message.place) == 1 then
      tickets[#tickets + 1] = ticket
      if rewritten ~= '' then write('HSET', pipe.messages, ticket, rewritten) end
    end
  end
  write_all('HDEL', pipe.deaths, tickets)
  write_all('HDEL', pipe.marks, tickets)
  Queue.place(pipe, tickets, {})
  return #tickets
end

-- Discard some of the groups that a join's pipe waits for. Returns how many.
function commands.discard_groups()
  local oldest = Groups.summary(request.pipe, BITE).oldest
  for _, group in ipairs(oldest) do Groups.discard(group.id) end
  return #oldest
end

function commands.open_groups()
  return Groups.summary(request.pipe, request.limit)
end

function commands.set_ordered()
  Queue.set_ordered(Pipes.use(request.pipe), request.ordered)
end

function commands.tallies()
  local tallies = {}
  for i, name in ipairs(call('SMEMBERS', PIPES)) do
    local totals = call('HMGET', Pipes.key(name, 'state'), 'processed', 'dropped', 'failed')
    for j = 1, 3 do totals[j] = tonumber(totals[j]) or 0 end
    tallies[i] = { name, { processed = totals[1], dropped = totals[2], failed = totals[3] } }
  end
  return tallies
end

function commands.records()
  local found, sizes = call('HGETALL', RECORDS), {}
  for i = 1, #found, 2 do
    Blobs.give(found[i + 1])
    sizes[#sizes + 1] = { found[i], #found[i + 1] }
  end
  return sizes
end

function commands.write_records()
  checked_size('HLEN', RECORDS)
  for _, record in ipairs(request) do
    if record.size then
      write('HSET', RECORDS, record.name, Blobs.take(record.size))
    else
      write('HDEL', RECORDS, record.name)
    end
  end
end
