-- New messages, from a send, a hop or another broker: `screen` only reads, then `store` writes.

local Intake = {}

local function dedupe_key(pipe_name, dedupe)
  return prefix .. 'dedupe:' .. pipe_name .. ':' .. dedupe
end

local admitted, admitted_by_pipe, first_ids = {}, {}, {}

local function admitted_to(pipe_name)
  if not admitted_by_pipe[pipe_name] then
    Pipes.open(pipe_name)
    admitted_by_pipe[pipe_name] = { pipe = pipe_name, records = {}, details = {} }
    admitted[#admitted + 1] = admitted_by_pipe[pipe_name]
  end
  return admitted_by_pipe[pipe_name]
end

-- Take a batch's records from the request, leaving out duplicates and what has no room.
-- Returns how many messages were dealt with, and a {position, first id} for each duplicate.
function Intake.screen(batch, room)
  local into, dealt, duplicates = admitted_to(batch.pipe), 0, {}
  for _, detail in ipairs(batch.details) do
    local blob = Blobs.take(detail.size)
    local key = detail.dedupe and dedupe_key(batch.pipe, detail.dedupe)
    local first_id = key and (first_ids[key] or call('GET', key))
    if first_id then
      duplicates[#duplicates + 1] = { dealt, first_id }
      dealt = dealt + 1
    elseif room <= 0 then
      break
    else
      if key then first_ids[key] = detail.id end
      local record, count = (detail.count and STAMP or STAMP_OF_ONE) .. blob, detail.count or 1
      local fits = count <= room
      if not fits then record, detail.count, count = Bundles.halves(record, room), room, room end
      into.records[#into.records + 1], into.details[#into.details + 1] = record, detail
      dealt, room = dealt + count, room - count
      if not fits then break end
    end
  end
  return dealt, duplicates
end

function Intake.skip(batch)
  for _, detail in ipairs(batch.details) do Blobs.take(detail.size) end
end

-- True if the message waits in a group, and is not to be queued.
local function absorb(record, detail)
  if detail.part_of and Groups.park(detail.part_of, record) then return true end
  if detail.groups then
    for _, id in ipairs(detail.groups) do Groups.count(id, 1) end
  end
  return detail.opens_group
end

function Intake.store()
  for key, id in pairs(first_ids) do write('SET', key, id, 'EX', DEDUPE_SECONDS) end
  -- Batches are by pipe, so a part may come before the message that opens its group.
  for _, batch in ipairs(admitted) do
    for i, detail in ipairs(batch.details) do
      if detail.opens_group then Groups.open(batch.pipe, batch.records[i], detail) end
    end
  end
  for _, batch in ipairs(admitted) do
    local records, details, count = {}, {}, 0
    for i, detail in ipairs(batch.details) do
      if not absorb(batch.records[i], detail) then
        count = count + 1
        records[count], details[count] = batch.records[i], detail
      end
    end
    if count > 0 then Queue.add(Pipes.use(batch.pipe), records, details) end
  end
end

function Intake.release_dedupe(pipe_name, dedupe, id)
  local key = dedupe_key(pipe_name, dedupe)
  if redis.pcall('GET', key) == id then write('UNLINK', key) end
end

function commands.send()
  local receipt = prefix .. 'sent:' .. request.token
  local earlier = call('GET', receipt)
  if earlier then return cmsgpack.unpack(earlier) end
  local room = math.huge
  if request.capacity then
    local depth = Pipes.depth(Pipes.open(request.batch.pipe))
    room = request.capacity - depth.ready - depth.held - depth.delayed - depth.in_flight
  end
  local count, duplicates = Intake.screen(request.batch, room)
  Intake.store()
  Groups.commit()
  local result = { now = now, count = count, duplicates = duplicates }
  if has_written then write('SET', receipt, cmsgpack.pack(result), 'EX', RESEND_SECONDS) end
  return result
end

function commands.forward()
  local receipts = {}
  for _, parcel in ipairs(request) do
    local receipt = prefix .. 'receipt:' .. parcel.source .. ':' .. parcel.input_id
    local is_repeat = receipts[receipt] or call('EXISTS', receipt) == 1
    for _, batch in ipairs(parcel.batches) do
      if is_repeat then Intake.skip(batch) else Intake.screen(batch, math.huge) end
    end
    if not is_repeat then receipts[receipt] = true end
  end
  Intake.store()
  Groups.commit()
  for receipt in pairs(receipts) do write('SET', receipt, '', 'EX', RECEIPT_SECONDS) end
end
