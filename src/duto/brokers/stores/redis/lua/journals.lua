-- Journals: streams that are bounded by size and age.

local Journals = {}

local JOURNAL_BYTES = prefix .. 'journal_bytes'

local function stream_of(name)
  return prefix .. 'journal:' .. name
end

function Journals.check(name)
  checked_size('HLEN', JOURNAL_BYTES)
  checked_size('XLEN', stream_of(name))
end

function Journals.append(entry, data)
  local stream = stream_of(entry.journal)
  local newest = write('XADD', stream, '*', 'data', data)
  local bytes = (tonumber(call('HGET', JOURNAL_BYTES, entry.journal)) or 0) + #data
  -- A long backlog of old entries goes over several rounds.
  for _ = 1, BITE do
    local oldest = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    local id, size = oldest[1], #oldest[2][2]
    if id == newest then
      bytes = size
      break
    end
    local age = now - tonumber(id:match('^%d+')) / 1000
    if bytes - size < entry.keep_bytes and age <= entry.keep_seconds then break end
    write('XDEL', stream, id)
    bytes = bytes - size
  end
  write('HSET', JOURNAL_BYTES, entry.journal, bytes)
end

function commands.journal_page()
  local stream, before, sizes, bytes = stream_of(request.name), request.before, {}, 0
  while #sizes < request.limit and bytes <= CLAIM_BYTES do
    local entry = call('XREVRANGE', stream, before and '(' .. before or '+', '-', 'COUNT', 1)[1]
    if not entry then break end
    local data = entry[2][2]
    Blobs.give(data)
    before, bytes = entry[1], bytes + #data
    sizes[#sizes + 1] = { before, #data }
  end
  return sizes
end
