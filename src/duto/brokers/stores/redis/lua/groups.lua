-- Groups that wait for a join. A group is open, under its id, until it counts no message. It is
-- then kept under its `name`, with its parts, for as long as the message that calls its join.

local Groups = {}

local PARTS, OPEN_GROUPS = prefix .. 'parts', prefix .. 'open_groups'

-- The open groups that this command changes. Each is written once, however many parts move.
local changed = {}

local function read_group(field)
  local group = read_packed(GROUPS, field)
  if group and not group.id then group.id, group.name, group.number = field, field, 0 end
  return group
end

-- Number 0 is the message that waits to call the join. It is empty once that is queued.
local function part_field(group, number)
  return string.format('%d ', number) .. group.name
end

-- `bundled` counts the parts that share a record with the one before them.
local function record_count(group)
  return group.arrived - (group.bundled or 0)
end

local function part_fields(group)
  local fields = {}
  for number = 1, record_count(group) do fields[number] = part_field(group, number) end
  return fields
end

local function place_by_age(group)
  return group.pipe .. ' ' .. sortable(math.floor(group.opened_at * 1e6)) .. group.id
end

-- The group, to be changed, if it is open.
local function change(id)
  if changed[id] == nil then
    local group = read_group(id)
    changed[id] = group and group.is_open and group
  end
  return changed[id]
end

local function close(group)
  group.is_open, changed[group.id] = false, false
  write('ZREM', OPEN_GROUPS, place_by_age(group))
  write('HDEL', GROUPS, group.id)
  write('HSET', GROUPS, group.name, cmsgpack.pack(group))
  write('HSET', PARTS, part_field(group, 0), '')
end

function Groups.check()
  if call('EXISTS', GROUPS, PARTS, OPEN_GROUPS) == 0 then return end
  local has_groups, has_parts = checked_size('HLEN', GROUPS) > 0, checked_size('HLEN', PARTS) > 0
  local has_open = checked_size('ZCARD', OPEN_GROUPS) > 0
  if has_groups ~= has_parts or (has_open and not has_groups) then
    refuse('damaged', GROUPS .. ', ' .. PARTS .. ' and ' .. OPEN_GROUPS)
  end
end

function Groups.count(id, more)
  if is_job(id) then return Jobs.count(id, more) end
  local group = change(id)
  if group then group.pending = group.pending + more end
end

local function open(new)
  local number = write('HINCRBY', STORE, 'groups', 1)
  local group = {
    id = new.id, number = number, pipe = new.pipe, trace = new.trace, opened_at = now,
    is_open = true, pending = 0, arrived = 0, priority = new.priority, key = new.key,
    outer = new.groups,
    -- An id may open a group again while the last one's join waits. Format 1 has only ids.
    name = format == 1 and new.id or new.id .. ' ' .. number,
  }
  changed[new.id] = group
  write('HSET', PARTS, part_field(group, 0), new.record)
  write('ZADD', OPEN_GROUPS, 0, place_by_age(group))
end

-- Count a new record's messages in their groups. True if it waits here, and is not to be queued.
function Groups.absorb(new)
  local count = new.count or 1
  if new.keep then
    return not Jobs.open(new.groups[1], new.keep)
  elseif new.part_of and is_job(new.part_of) then
    Jobs.park(new.part_of, new.record)
    return true
  elseif new.opens_group then
    if change(new.id) or call('HEXISTS', GROUPS, new.id) == 1 then return true end
    open(new)
  elseif new.part_of and change(new.part_of) then
    local group = change(new.part_of)
    group.arrived, group.bundled = group.arrived + count, (group.bundled or 0) + count - 1
    write('HSET', PARTS, part_field(group, record_count(group)), new.record)
    return true
  end
  for _, id in ipairs(new.groups or {}) do Groups.count(id, count) end
  return new.opens_group
end

function Groups.parts(name)
  return read_fields(PARTS, part_fields(read_group(name)))
end

function Groups.drop(name)
  local group = read_group(name)
  write_all('HDEL', PARTS, part_fields(group))
  write('HDEL', PARTS, part_field(group, 0))
  write('HDEL', GROUPS, name)
end

-- Members have left the pipeline, so this group and those around it can never be whole.
function Groups.discard(id, count)
  if is_job(id) then return Jobs.count(id, -(count or 1), 'lost') end
  local group = change(id)
  if not group then return end
  close(group)
  Groups.drop(group.name)
  for _, outer in ipairs(group.outer or {}) do Groups.discard(outer) end
end

-- Write the counts, and queue the message of each group that counts none, oldest first.
function Groups.commit()
  local whole = {}
  for id, group in pairs(changed) do
    if group and group.pending == 0 then
      whole[#whole + 1] = group
    elseif group then
      write('HSET', GROUPS, id, cmsgpack.pack(group))
    end
  end
  table.sort(whole, function(one, other) return one.number < other.number end)
  for _, group in ipairs(whole) do
    local record = STAMP .. call('HGET', PARTS, part_field(group, 0)):sub(#STAMP + 1)
    close(group)
    local new = { record = record, priority = group.priority, key = group.key, calls = group.name }
    Queue.add(Pipes.use(group.pipe), { new })
  end
end

function commands.open_groups()
  local first, last = '[' .. request.pipe .. ' ', '(' .. request.pipe .. '!'
  local places = call('ZRANGEBYLEX', OPEN_GROUPS, first, last, 'LIMIT', 0, request.limit)
  local id_at = #first + #sortable(0)
  local oldest = map(places, function(place) return read_group(place:sub(id_at)) end)
  return { count = call('ZLEXCOUNT', OPEN_GROUPS, first, last), oldest = oldest }
end

function commands.discard_groups()
  local oldest = commands.open_groups().oldest
  for _, group in ipairs(oldest) do Groups.discard(group.id) end
  return #oldest > 0
end
