-- New messages, from a send, a hop or another broker: `screen` only reads, then `store` writes.

local Intake = {}

local function dedupe_key(pipe_name, dedupe)
  return prefix .. 'dedupe:' .. pipe_name .. ':' .. dedupe
end

local admitted, first_ids = {}, {}

-- A bundle of more messages has a header that format 1 does not know.
local FORMAT_1_COUNT = 127

-- Admit the first `room` messages of a new record, in pieces if the pipe cannot keep it whole.
local function admit(new, room)
  local count, most = new.count or 1, math.huge
  if type(new.packed) == 'number' then new.packed = ARGV[new.packed] end
  new.record = Bundles.record(STAMP, new.sizes or '', new.packed)
  if format == 1 then most = (new.key or new.groups or new.priority) and 1 or FORMAT_1_COUNT end
  local pipe = Pipes.open(new.pipe)
  if pipe.is_fair or (new.key and pipe.is_ordered) then most = 1 end
  if count <= math.min(most, room) then return table.insert(admitted, new) end
  local function ends_after(position) return position == room or math.fmod(position, most) == 0 end
  local left = room
  for _, piece in ipairs(Bundles.pieces(new.record, new.key, ends_after)) do
    piece.pipe, piece.priority = new.pipe, new.priority
    piece.groups, piece.part_of = new.groups, new.part_of
    if left > 0 then table.insert(admitted, piece) end
    left = left - piece.count
  end
end

-- Admit these additions, leaving out duplicates and what has no room. Returns how many messages
-- were dealt with, and a {position, first id} for each duplicate.
function Intake.screen(additions, room)
  local dealt, duplicates, debounced = 0, {}, {}
  for _, new in ipairs(additions) do
    local pipe = Pipes.open(new.pipe)
    if new.debounce then Debounce.check(pipe) end
    if new.keep and format == 1 then refuse('too_old', 'keep jobs') end
    local key = new.dedupe and dedupe_key(new.pipe, new.dedupe)
    local first_id = key and (first_ids[key] or call('GET', key))
    if first_id then
      duplicates[#duplicates + 1] = { dealt, first_id }
      dealt = dealt + 1
    elseif new.debounce and (debounced[new.key] or Debounce.would_replace(pipe, new.key)) then
      admit(new, 1)
      dealt = dealt + 1
    elseif room <= 0 then
      break
    else
      if new.debounce then debounced[new.key] = true end
      if key then first_ids[key] = new.id end
      admit(new, room)
      local count = new.count or 1
      if count > room then return dealt + room, duplicates end
      dealt, room = dealt + count, room - count
    end
  end
  return dealt, duplicates
end

function Intake.store()
  for key, id in pairs(first_ids) do write('SET', key, id, 'EX', DEDUPE_SECONDS) end
  local by_pipe = {}
  for _, new in ipairs(admitted) do
    if new.debounce then
      local pipe = Pipes.use(new.pipe)
      if by_pipe[new.pipe] then Queue.add(pipe, by_pipe[new.pipe]) end
      by_pipe[new.pipe] = nil
      Debounce.add(pipe, new)
    elseif not ((new.groups or new.opens_group) and Groups.absorb(new)) then
      by_pipe[new.pipe] = by_pipe[new.pipe] or {}
      table.insert(by_pipe[new.pipe], new)
    end
  end
  for name, additions in pairs(by_pipe) do Queue.add(Pipes.use(name), additions) end
end

function Intake.release_dedupe(pipe_name, dedupe, id)
  local key = dedupe_key(pipe_name, dedupe)
  if redis.pcall('GET', key) == id then write('UNLINK', key) end
end

function commands.send()
  local receipt, room = prefix .. 'sent:' .. request.token, math.huge
  local earlier = call('GET', receipt)
  if earlier then return cmsgpack.unpack(earlier) end
  if request.capacity then
    local depth = Pipes.depth(request.additions[1].pipe)
    room = request.capacity - depth.ready - depth.held - depth.delayed - depth.in_flight
  end
  local count, duplicates = Intake.screen(request.additions, room)
  Intake.store()
  Groups.commit()
  local result = { now = now, count = count, duplicates = duplicates }
  if count > 0 then write('SET', receipt, cmsgpack.pack(result), 'EX', RESEND_SECONDS) end
  return result
end

function commands.forward()
  local receipts = {}
  for _, hop in ipairs(request.hops) do
    local receipt = prefix .. 'receipt:' .. hop.name
    if not receipts[receipt] and call('EXISTS', receipt) == 0 then
      receipts[receipt] = true
      Intake.screen(hop.additions, math.huge)
    end
  end
  Intake.store()
  Groups.commit()
  for receipt in pairs(receipts) do write('SET', receipt, '', 'EX', RECEIPT_SECONDS) end
end
