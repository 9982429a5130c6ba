-- One round of a runner or a receiver. See Exchange in requests.py.

local function settle(settled, lease)
  local pipe = Pipes.open(settled.pipe)
  for _, id in ipairs(Queue.finish(pipe, lease, settled.done)) do Groups.drop(id) end
  for _, left in ipairs(settled.left) do
    local id, count = unpack(left)
    if lease.is_runner then Groups.count(id, -count) else Groups.discard(id) end
  end
  Queue.put_back(pipe, lease, settled.put_back)
  Queue.bury(pipe, lease, settled.dead)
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
  for _, batch in ipairs(request.outputs) do Intake.screen(batch, math.huge) end
  for _, entry in ipairs(request.entries) do Journals.check(entry.journal) end

  -- All is checked: the first write follows.
  lease = lease or Leases.open(request.lease.id, request.lease.is_runner)
  for _, other in ipairs(expired) do Leases.close(other, other.is_runner) end
  Intake.store()
  for _, settled in ipairs(request.settled) do settle(settled, lease) end
  Groups.commit()
  local handouts = {}
  for i, claim in ipairs(request.claims) do handouts[i] = Claims.take(claim, lease) end
  local note = request.note_size and Blobs.take(request.note_size)
  add_tallies()
  for _, entry in ipairs(request.entries) do Journals.append(entry, Blobs.take(entry.size)) end

  local seconds = request.lease.seconds
  if request.last then
    Leases.close(lease, false)
  -- An idle round writes nothing, so it costs no fsync. A repeat always writes, which fences off
  -- the first try in case that is still on its way.
  elseif has_written or note or request.is_repeat or lease.expires_at - now < seconds * 0.8 then
    lease.round = request.number
    Leases.renew(lease, seconds, note)
    Leases.remember_claims(lease, handouts)
  end
  return lease, handouts
end

function commands.exchange()
  Leases.check()
  for _, name in ipairs(request.pipes) do Pipes.open(name) end
  local lease, handouts = Leases.find(request.lease.id), {}
  if lease then
    Leases.check_pipes(lease)
  elseif request.number > 1 then
    refuse('lost')
  end

  if lease and lease.round < request.confirmed then
    -- The server has forgotten commits, so the client's tickets may now name other messages.
    Leases.close(lease, false)
    refuse('forgotten')
  elseif not lease or lease.round < request.number then
    lease, handouts = apply(lease)
  elseif lease.round == request.number then
    for i, earlier in ipairs(Leases.last_claims(lease)) do
      handouts[i] = Claims.take_again(earlier, lease)
    end
    Leases.renew(lease, request.lease.seconds)
  end -- Otherwise this is a late copy of an old round, which nobody waits for.

  local depths = {}
  for i, name in ipairs(request.watch) do depths[i] = Pipes.depth(Pipes.open(name)) end
  return { now = now, confirmed = lease.round, handouts = handouts, depths = depths }
end
