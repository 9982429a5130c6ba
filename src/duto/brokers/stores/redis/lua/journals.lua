-- Journals: streams that are bounded by size and age.

local Journals = {}

local JOURNAL, JOURNAL_BYTES = prefix .. 'journal:', prefix .. 'journal_bytes'

function Journals.check(entry)
  checked_size('HLEN', JOURNAL_BYTES)
  checked_size('XLEN', JOURNAL .. entry.journal)
end

function Journals.append(entry)
  local stream = JOURNAL .. entry.journal
  local newest = write('XADD', stream, '*', 'data', entry.data)
  local bytes = (tonumber(call('HGET', JOURNAL_BYTES, entry.journal)) or 0) + #entry.data
  -- A long backlog of old entries goes over several rounds.
  for _ = 1, BATCH do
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

-- Attaches entries, from `start` backwards. Returns where the next page starts.
function commands.journal_page()
  local stream, start, bytes = JOURNAL .. request.name, request.start, 0
  while #attachments < request.limit and bytes <= CLAIM_BYTES do
    local entry = call('XREVRANGE', stream, start, '-', 'COUNT', 1)[1]
    if not entry then return '' end
    table.insert(attachments, entry[2][2])
    start, bytes = '(' .. entry[1], bytes + #entry[2][2]
  end
  return start
end
