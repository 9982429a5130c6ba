-- Bundles, as model/bundle.py defines them. Each is one record, because Lua's cost is by the value
-- and hardly by the byte. It is only ever ready or in flight, and is cut where its messages part.
--
-- A record is the MessagePack array [sent_at, sizes, envelopes]. `sizes` has two bytes for each
-- envelope, to cut by; a message that was never in a bundle has none. The hash `keys` has a single
-- message's key, and a bundle's keys as a JSON array.

local Bundles = {}

local STAMP = '\147\203' .. struct.pack('>d', now)

function Bundles.record(stamp, sizes, envelopes)
  if #sizes == 0 then return stamp .. '\196\0\145' .. envelopes end
  local head = #sizes < 256 and string.char(196, #sizes) or struct.pack('>BH', 197, #sizes)
  return stamp .. head .. sizes .. string.char(220, 0, #sizes / 2) .. envelopes
end

local function keys_between(keys, first, last)
  if first < last then return cjson.encode({ unpack(keys, first, last) }) end
  return keys[first] ~= cjson.null and keys[first] or nil
end

-- A bundle's pieces, each a {record, count, key}. One ends wherever `ends_after(position)`.
function Bundles.pieces(record, key, ends_after)
  local stamp, keys = record:sub(1, #STAMP), key and cjson.decode(key)
  local layout = record:byte(#STAMP + 1) == 196 and '>Bc0' or '>Hc0'
  local sizes, sizes_end = struct.unpack(layout, record, #STAMP + 2)
  local pieces, first, from, beyond = {}, 1, sizes_end + 3, sizes_end + 3
  for last = 1, #sizes / 2 do
    local high, low = sizes:byte(2 * last - 1, 2 * last)
    beyond = beyond + 256 * high + low
    if 2 * last == #sizes or ends_after(last) then
      local own_sizes = sizes:sub(2 * first - 1, 2 * last)
      pieces[#pieces + 1] = {
        record = Bundles.record(stamp, own_sizes, record:sub(from, beyond - 1)),
        count = last - first + 1,
        key = keys and keys_between(keys, first, last),
      }
      first, from = last + 1, beyond
    end
  end
  return pieces
end

-- Replace a bundle, placed in `set` behind `lead`, by its pieces.
-- Returns the ticket and the record of the first.
function Bundles.cut(pipe, set, lead, whole, ends_after)
  local key, marks = call('HGET', pipe.keys, whole), call('HGET', pipe.marks, whole)
  local places, records, keys, all_marks, sequence = {}, {}, {}, {}, sequence_of(whole)
  for i, piece in ipairs(Bundles.pieces(call('HGET', pipe.messages, whole), key, ends_after)) do
    local ticket = new_ticket(priority_of(whole), sequence, piece.count)
    places[i], sequence = lead .. ticket, sequence + piece.count
    append_pair(records, ticket, piece.record)
    if piece.key then append_pair(keys, ticket, piece.key) end
    if marks then append_pair(all_marks, ticket, marks) end
  end
  add_places(set, places)
  write('ZREM', set, lead .. whole)
  local fields = { [pipe.messages] = records, [pipe.keys] = keys, [pipe.marks] = all_marks }
  for hash, values in pairs(fields) do
    write_all('HSET', hash, values)
    write('HDEL', hash, whole)
  end
  return records[1], records[2]
end

-- See that no bundle has messages both inside and outside one of these runs.
function Bundles.isolate(pipe, set, lead, runs)
  local cuts = {}
  for _, run in ipairs(runs) do
    local start = '[' .. lead .. new_ticket(run.priority, 0, 0)
    for _, edge in ipairs({ run.first, run.beyond }) do
      local before = '(' .. lead .. new_ticket(run.priority, edge, 0)
      local place = call('ZREVRANGEBYLEX', set, before, start, 'LIMIT', 0, 1)[1]
      local whole = place and ticket_at(place)
      if whole and edge - sequence_of(whole) < count_of(whole) then
        cuts[whole] = cuts[whole] or {}
        cuts[whole][edge - sequence_of(whole)] = true
      end
    end
  end
  for whole, ends in pairs(cuts) do
    Bundles.cut(pipe, set, lead, whole, function(position) return ends[position] end)
  end
end

-- The tickets of messages whose runs are isolated. See Receipts in requests.py.
function Bundles.tickets(set, lead, receipts)
  local tickets = receipts.tickets or {}
  for _, run in ipairs(receipts.runs or {}) do
    local from = '[' .. lead .. new_ticket(run.priority, run.first, 0)
    local to = '(' .. lead .. new_ticket(run.priority, run.beyond, 0)
    for _, place in ipairs(call('ZRANGEBYLEX', set, from, to)) do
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
