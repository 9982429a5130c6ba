-- Bundles: plain messages that arrived together are stored, claimed and removed as one record,
-- because Lua's cost is by the value and hardly by the byte. A bundle is only ever ready or in
-- flight, and is cut wherever its messages part ways.
--
-- A record is the MessagePack array [sent_at, sizes, envelopes]. `sizes` has two bytes for each
-- envelope, to cut by; a message that was never in a bundle has none.

local Bundles = {}

local STAMP = '\147\203' .. struct.pack('>d', now)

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

-- Cut a bundle, placed in `set` behind `lead`, after `count` messages. Returns the first half.
function Bundles.cut(pipe, set, lead, whole, count)
  local head = new_ticket(DEFAULT_PRIORITY, sequence_of(whole), count)
  local tail = new_ticket(DEFAULT_PRIORITY, sequence_of(whole) + count, count_of(whole) - count)
  local head_record, tail_record = Bundles.halves(call('HGET', pipe.messages, whole), count)
  write('HSET', pipe.messages, head, head_record, tail, tail_record)
  write('HDEL', pipe.messages, whole)
  write('ZADD', set, 0, lead .. head, 0, lead .. tail)
  write('ZREM', set, lead .. whole)
  local marks = call('HGET', pipe.marks, whole)
  if marks then
    write('HSET', pipe.marks, head, marks, tail, marks)
    write('HDEL', pipe.marks, whole)
  end
  return head, head_record
end

-- The tickets that cover exactly these messages. See Receipts in bundles.py.
function Bundles.cover(pipe, set, lead, receipts)
  local function bound(sequence)
    return lead .. new_ticket(DEFAULT_PRIORITY, sequence, 0)
  end

  local function cut_before(sequence)
    local before, start = '(' .. bound(sequence), '[' .. bound(0)
    local place = call('ZREVRANGEBYLEX', set, before, start, 'LIMIT', 0, 1)[1]
    if not place then return end
    local count = sequence - sequence_of(ticket_at(place))
    if count < count_of(place) then Bundles.cut(pipe, set, lead, ticket_at(place), count) end
  end

  local tickets = receipts.tickets
  for _, run in ipairs(receipts.runs) do
    local first, beyond = run[1], run[2] + 1
    cut_before(first)
    cut_before(beyond)
    for _, place in ipairs(call('ZRANGEBYLEX', set, '[' .. bound(first), '(' .. bound(beyond))) do
      tickets[#tickets + 1] = ticket_at(place)
    end
  end
  return tickets
end

-- Keep only the places that it takes to reach `wanted` messages.
function Bundles.trim(places, wanted)
  local kept = {}
  for i, place in ipairs(places) do
    kept[i], wanted = place, wanted - count_of(place)
    if wanted <= 0 then break end
  end
  return kept
end
