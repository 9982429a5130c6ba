-- One round of a runner or a receiver. See `exchange` in requests.py.

local function settle(settled, lease)
  local pipe = Pipes.open(settled.pipe)
  Bundles.isolate(pipe, pipe.in_flight, sortable(lease.number), settled.runs)
  map(Queue.forget(pipe, Queue.take_back(pipe, lease, settled.done)), Groups.drop)
  for id, count in pairs(settled.left) do
    if lease.is_runner then Groups.count(id, -count) else Groups.discard(id, count) end
  end
  local returned, dues = Queue.take_back(pipe, lease, settled.returned), {}
  for _, back in ipairs(settled.put_back) do
    local ticket = Queue.take_back(pipe, lease, back.receipts)[1]
    returned[#returned + 1], dues[ticket] = ticket, due_after(back.delay)
    write('HSET', pipe.marks, ticket, cmsgpack.pack(back.marks))
  end
  Queue.place(pipe, returned, dues)
  for _, dead in ipairs(settled.dead) do
    local ticket = Queue.take_back(pipe, lease, dead.receipts)[1]
    dead.receipts, dead.died_at, news[pipe.name] = nil, now, true
    if dead.jobs then Jobs.note_death(dead.jobs, pipe, ticket) end
    write('ZADD', pipe.dead, 0, place_by_arrival(ticket))
    write('HSET', pipe.deaths, ticket, cmsgpack.pack(dead))
  end
end

local function add_tallies()
  for name, tally in pairs(request.tallies) do
    for total, count in pairs(tally) do
      if count ~= 0 then write('HINCRBY', Pipes.use(name).state, total, count) end
    end
  end
end

local function apply(lease)
  local expired = request.recover and Leases.expired(request.lease) or {}
  Intake.screen(request.outputs, math.huge)
  map(request.entries, Journals.check)
  Jobs.require_running(request.jobs)
  Values.check(request.writes)

  -- All is checked: the first write follows.
  lease = lease or Leases.open(request.lease.id, request.lease.is_runner)
  for _, other in ipairs(expired) do Leases.close(other, other.is_runner) end
  Intake.store()
  for _, settled in ipairs(request.settled) do settle(settled, lease) end
  Groups.commit()
  local handouts = map(request.claims, function(claim) return Claims.take(claim, lease) end)
  add_tallies()
  map(request.entries, Journals.append)
  Values.write(request.writes)

  local seconds, note = request.lease.seconds, request.note
  if request.last then
    Leases.close(lease, false)
  -- An idle round writes nothing, so it costs no fsync. A repeat always writes, which fences off
  -- the first try in case that is still on its way.
  elseif has_written or note or request.is_repeat or lease.expires_at - now < seconds * 0.8 then
    lease.round = request.number
    Leases.renew(lease, seconds, note, handouts)
  end
  return lease, handouts
end

function commands.exchange()
  Leases.check()
  map(request.pipes, Pipes.open)
  local lease, handouts = Leases.find(request.lease.id), {}
  if not lease and request.number > 1 then
    refuse('lost')
  elseif lease and lease.round < request.confirmed then
    -- The server has forgotten commits, so the client's tickets may now name other messages.
    Leases.close(lease, false)
    refuse('forgotten')
  elseif not lease or lease.round < request.number then
    lease, handouts = apply(lease)
  elseif lease.round == request.number then
    handouts = map(read_packed(LAST_CLAIMS, lease.id), function(earlier)
      return Claims.give_again(earlier, lease)
    end)
    Leases.renew(lease, request.lease.seconds, nil, handouts)
  end -- Otherwise this is a late copy of an old round, which nobody waits for.
  local depths = map(request.watch, Pipes.depth)
  return { now = now, confirmed = lease.round, handouts = handouts, depths = depths }
end
