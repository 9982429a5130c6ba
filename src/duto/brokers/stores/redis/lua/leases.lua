-- Leases: opening, renewing, closing and finding those to recover.

local Leases = {}

local LEASES, EXPIRIES = prefix .. 'leases', prefix .. 'expiries'
local NOTES, LAST_CLAIMS = prefix .. 'notes', prefix .. 'last_claims'

function Leases.check()
  checked_size('HLEN', LEASES)
  checked_size('ZCARD', EXPIRIES)
  checked_size('HLEN', NOTES)
  checked_size('HLEN', LAST_CLAIMS)
end

function Leases.find(id)
  local packed = call('HGET', LEASES, id)
  return packed and cmsgpack.unpack(packed)
end

function Leases.check_pipes(lease)
  for name in pairs(lease.pipes) do Pipes.open(name) end
end

function Leases.open(id, is_runner)
  local number = write('HINCRBY', STORE, 'leases', 1)
  return { id = id, number = number, is_runner = is_runner, round = 0, expires_at = 0, pipes = {} }
end

function Leases.renew(lease, seconds, note)
  lease.expires_at = now + seconds
  write('HSET', LEASES, lease.id, cmsgpack.pack(lease))
  write('ZADD', EXPIRIES, lease.expires_at, lease.id)
  if note then write('HSET', NOTES, lease.id, note) end
end

function Leases.remember_claims(lease, handouts)
  write('HSET', LAST_CLAIMS, lease.id, cmsgpack.pack(handouts))
end

function Leases.last_claims(lease)
  return cmsgpack.unpack(call('HGET', LAST_CLAIMS, lease.id))
end

function Leases.close(lease, with_strike)
  for name in pairs(lease.pipes) do Queue.release(Pipes.open(name), lease, with_strike) end
  write('ZREM', EXPIRIES, lease.id)
  for _, hash in ipairs({ LEASES, NOTES, LAST_CLAIMS }) do write('HDEL', hash, lease.id) end
end

-- The expired leases that `own` may recover, with their pipes checked.
function Leases.expired(own)
  local expired = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', EXPIRIES, '-inf', now)) do
    local lease = id ~= own.id and Leases.find(id)
    if lease and (own.is_runner or not lease.is_runner) then
      Leases.check_pipes(lease)
      expired[#expired + 1] = lease
    end
  end
  return expired
end

function commands.runners()
  local ids, sizes = call('ZRANGEBYSCORE', EXPIRIES, now, '+inf'), {}
  for i, note in ipairs(read_fields(NOTES, ids)) do
    if note then
      Blobs.give(note)
      sizes[#sizes + 1] = { ids[i], #note }
    end
  end
  return sizes
end
