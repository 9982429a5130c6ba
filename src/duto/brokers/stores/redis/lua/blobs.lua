-- Binary values travel beside the request and the result, many to a piece, because the client
-- pays for each argument and cmsgpack has no binary type. See blobs.py for the other end.

local Blobs = {}

local piece_number, offset = FIRST_PIECE, 0

-- The request's next value.
function Blobs.take(size)
  if size == 0 then return '' end
  local piece = ARGV[piece_number]
  local value = size == #piece and piece or piece:sub(offset + 1, offset + size)
  offset = offset + size
  if offset == #piece then piece_number, offset = piece_number + 1, 0 end
  return value
end

local pieces, waiting, waiting_bytes = {}, {}, 0

local function flush()
  if #waiting > 0 then
    pieces[#pieces + 1] = #waiting == 1 and waiting[1] or table.concat(waiting)
    waiting, waiting_bytes = {}, 0
  end
end

function Blobs.give(value)
  -- Beyond the size of its buffer, table.concat copies everything several times.
  if waiting_bytes + #value > 8000 then flush() end
  waiting[#waiting + 1] = value
  waiting_bytes = waiting_bytes + #value
end

function Blobs.reply(result)
  flush()
  table.insert(pieces, 1, cmsgpack.pack(result))
  return pieces
end
