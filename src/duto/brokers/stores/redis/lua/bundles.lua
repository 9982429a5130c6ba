-- Bundles: plain messages that arrived together are stored, claimed and removed as one record,
-- because Lua's cost is by the value and hardly by the byte. A bundle is only ever ready or in
-- flight, and is cut wherever its messages part ways.
--
-- A record is the MessagePack array [sent_at, sizes, envelopes]. `sizes` has two bytes for each
-- envelope, to cut by; a message that was never in a bundle has none.

local Bundles = {}

local STAMP = '\147\203' .. struct.pack('>d', now)
local STAMP_OF_ONE = STAMP .. '\196\0\145'

local function record_of(stamp, sizes, envelopes)
  local count = #sizes / 2
  return stamp .. string.char(196, #sizes) .. sizes .. string.char(220, 0, count) .. envelopes
end

-- A record's first `count` messages, and the rest.
function Bundles.halves(record, count)
  local stamp, sizes_at = record:sub(1, #STAMP), #STAMP + 3
  local sizes = record:sub(sizes_at, sizes_at + record:byte(sizes_at - 1) - 1)
  local first = sizes_at + #sizes + 3
  local middle = first
  for i = 1, 2 * count, 2 do middle = middle + 256 * sizes:byte(i) + sizes:byte(i + 1) end
  return record_of(stamp, sizes:sub(1, 2 * count), record:sub(first, middle - 1)),
    record_of(stamp, sizes:sub(2 * count + 1), record:sub(middle))
end

-- The functions below work in a sorted set, among the places that start with `lead`.
local function bound(lead, sequence)
  return lead .. new_ticket(DEFAULT_PRIORITY, sequence, 0)
end

-- See that no bundle has both this sequence number and the one before it.
function Bundles.cut(pipe, set, lead, sequence)
  local before, start = '(' .. bound(lead, sequence), '[' .. bound(lead, 0)
  local place = call('ZREVRANGEBYLEX', set, before, start, 'LIMIT', 0, 1)[1]
  if not place then return end
  local whole = ticket_at(place)
  local count = sequence - sequence_of(whole)
  if count >= count_of(whole) then return end
  local head = new_ticket(DEFAULT_PRIORITY, sequence - count, count)
  local tail = new_ticket(DEFAULT_PRIORITY, sequence, count_of(whole) - count)
  local head_record, tail_record = Bundles.halves(call('HGET', pipe.messages, whole), count)
  write('HSET', pipe.messages, head, head_record, tail, tail_record)
  write('HDEL', pipe.messages, whole)
  write('ZADD', set, 0, lead .. head, 0, lead .. tail)
  write('ZREM', set, place)
end

-- Add to `tickets` those that cover exactly these runs of sequence numbers.
function Bundles.cover(pipe, set, lead, runs, tickets)
  for _, run in ipairs(runs) do
    local first, beyond = run[1], run[2] + 1
    Bundles.cut(pipe, set, lead, first)
    Bundles.cut(pipe, set, lead, beyond)
    local from, to = '[' .. bound(lead, first), '(' .. bound(lead, beyond)
    for _, place in ipairs(call('ZRANGEBYLEX', set, from, to)) do
      tickets[#tickets + 1] = ticket_at(place)
    end
  end
  return tickets
end

-- A ticket for one message alone. Its receipt is a ticket, or its sequence number in a bundle.
function Bundles.single(pipe, set, lead, receipt)
  if type(receipt) == 'string' then return receipt end
  return Bundles.cover(pipe, set, lead, { { receipt, receipt } }, {})[1]
end

-- Keep only the places that it takes to reach `wanted` messages. Returns how many they have.
function Bundles.trim(places, wanted)
  local count, kept = 0, 0
  while kept < #places and count < wanted do
    kept = kept + 1
    count = count + count_of(places[kept])
  end
  for i = #places, kept + 1, -1 do places[i] = nil end
  return count
end
