-- Leases: opening, renewing, closing and finding those to recover.

local Leases = {}

local LEASES, EXPIRIES = prefix .. 'leases', prefix .. 'expiries'
local NOTES, LAST_CLAIMS = prefix .. 'notes', prefix .. 'last_claims'

function Leases.check()
  checked_size('HLEN', LEASES, NOTES, LAST_CLAIMS)
  checked_size('ZCARD', EXPIRIES)
end

-- A lease, with the pipes that it has claimed from checked.
function Leases.find(id)
  local lease = read_packed(LEASES, id)
  for name in pairs(lease and lease.pipes or {}) do Pipes.open(name) end
  return lease
end

function Leases.open(id, is_runner)
  local number = write('HINCRBY', STORE, 'leases', 1)
  return { id = id, number = number, is_runner = is_runner, round = 0, expires_at = 0, pipes = {} }
end

function Leases.renew(lease, seconds, note, handouts)
  lease.expires_at = now + seconds
  write('HSET', LEASES, lease.id, cmsgpack.pack(lease))
  write('HSET', LAST_CLAIMS, lease.id, cmsgpack.pack(map(handouts, Claims.summary)))
  write('ZADD', EXPIRIES, lease.expires_at, lease.id)
  if note then write('HSET', NOTES, lease.id, note) end
end

function Leases.close(lease, with_strike)
  for name in pairs(lease.pipes) do Queue.release(Pipes.open(name), lease, with_strike) end
  write('ZREM', EXPIRIES, lease.id)
  for _, hash in ipairs({ LEASES, NOTES, LAST_CLAIMS }) do write('HDEL', hash, lease.id) end
end

-- The expired leases that `own` may recover.
function Leases.expired(own)
  local expired = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', EXPIRIES, '-inf', now)) do
    local lease = id ~= own.id and Leases.find(id)
    if lease and (own.is_runner or not lease.is_runner) then expired[#expired + 1] = lease end
  end
  return expired
end

function Leases.live_runners()
  local ids = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', EXPIRIES, now, '+inf')) do
    local lease = read_packed(LEASES, id)
    if lease and lease.is_runner then ids[#ids + 1] = id end
  end
  return ids
end

function commands.runners()
  local ids = {}
  for _, id in ipairs(Leases.live_runners()) do
    local note = call('HGET', NOTES, id)
    if note then ids[#ids + 1], attachments[#ids + 1] = id, note end
  end
  return ids
end
