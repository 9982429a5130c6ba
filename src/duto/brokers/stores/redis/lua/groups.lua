-- Groups that wait for a join. A group is open until it counts no message, and is then kept,
-- with its parts, for as long as the message that calls its join.

local Groups = {}

local PARTS, OPEN_GROUPS = prefix .. 'parts', prefix .. 'open_groups'

-- A group is read once and written once in a command, however many of its parts move.
local loaded, touched, is_touched = {}, {}, {}

-- Number 0 is the message that waits to call the join. It is empty once that is queued.
local function part_field(id, number)
  return string.format('%d ', number) .. id
end

local function part_fields(id, group)
  local fields = {}
  for number = 1, group.arrived do fields[number] = part_field(id, number) end
  return fields
end

local function place_by_age(id, group)
  return group.pipe .. ' ' .. sortable(math.floor(group.opened_at * 1e6)) .. id
end

local function find(id)
  if loaded[id] == nil then
    local packed = call('HGET', GROUPS, id)
    loaded[id] = packed and cmsgpack.unpack(packed)
  end
  return loaded[id]
end

-- The group, to be changed, if it is open.
local function touch(id)
  local group = find(id)
  if not (group and group.is_open) then return nil end
  if not is_touched[id] then
    is_touched[id], touched[#touched + 1] = true, id
  end
  return group
end

local function close(id, group)
  group.is_open = false
  write('ZREM', OPEN_GROUPS, place_by_age(id, group))
  write('HSET', PARTS, part_field(id, 0), '')
end

function Groups.check()
  local has_groups, has_parts = checked_size('HLEN', GROUPS) > 0, checked_size('HLEN', PARTS) > 0
  local has_open = checked_size('ZCARD', OPEN_GROUPS) > 0
  if has_groups ~= has_parts or (has_open and not has_groups) then
    refuse('damaged', GROUPS .. ', ' .. PARTS .. ' and ' .. OPEN_GROUPS)
  end
end

function Groups.open(pipe_name, record, detail)
  local id = detail.id
  loaded[id] = {
    pipe = pipe_name, trace = detail.trace, opened_at = now, is_open = true,
    pending = 0, arrived = 0, priority = detail.priority, key = detail.key, outer = detail.groups,
  }
  write('HSET', PARTS, part_field(id, 0), record)
  write('ZADD', OPEN_GROUPS, 0, place_by_age(id, touch(id)))
end

function Groups.count(id, change)
  local group = touch(id)
  if group then group.pending = group.pending + change end
end

-- False if the group is gone.
function Groups.park(id, record)
  local group = touch(id)
  if not group then return false end
  group.arrived = group.arrived + 1
  write('HSET', PARTS, part_field(id, group.arrived), record)
  return true
end

function Groups.parts(id)
  return read_fields(PARTS, part_fields(id, find(id)))
end

function Groups.drop(id)
  write_all('HDEL', PARTS, part_fields(id, find(id)))
  write('HDEL', PARTS, part_field(id, 0))
  write('HDEL', GROUPS, id)
  loaded[id] = false
end

-- A member has left the pipeline, so this group and those around it can never be whole.
function Groups.discard(id)
  local group = touch(id)
  if not group then return end
  close(id, group)
  Groups.drop(id)
  for _, outer in ipairs(group.outer or {}) do Groups.discard(outer) end
end

-- Write the counts, and queue the message of each group that counts none.
function Groups.commit()
  for _, id in ipairs(touched) do
    local group = loaded[id]
    if group and group.pending == 0 then
      local record = STAMP .. call('HGET', PARTS, part_field(id, 0)):sub(#STAMP + 1)
      close(id, group)
      local detail = { priority = group.priority, key = group.key, calls = id }
      Queue.add(Pipes.use(group.pipe), { record }, { detail })
    end
    if group then write('HSET', GROUPS, id, cmsgpack.pack(group)) end
  end
end

-- How many groups a join's pipe waits for, and the oldest of them.
function Groups.summary(pipe_name, limit)
  local first, last = '[' .. pipe_name .. ' ', '(' .. pipe_name .. '!'
  local oldest = {}
  for i, place in ipairs(call('ZRANGEBYLEX', OPEN_GROUPS, first, last, 'LIMIT', 0, limit)) do
    local id = place:sub(#pipe_name + #sortable(0) + 2)
    local group = find(id)
    oldest[i] = {
      id = id, trace = group.trace, opened_at = group.opened_at,
      arrived = group.arrived, pending = group.pending,
    }
  end
  return { count = call('ZLEXCOUNT', OPEN_GROUPS, first, last), oldest = oldest }
end
