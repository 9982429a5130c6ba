-- Named values, indexed by name and by expiry. Format 1 has only a few, as data in `records`.

local Values = {}

local VALUES, RECORDS = prefix .. 'values', prefix .. 'records'
local NAMES, DEADLINES = prefix .. 'value_names', prefix .. 'value_expiries'

local function find_value(name)
  local value = read_packed(VALUES, name)
  if value and (value.expires_at or math.huge) > now then return value end
  return { data = '', count = 0, version = 0 }
end

local function remove_values(names)
  write_all('HDEL', VALUES, names)
  write_all('ZREM', NAMES, names)
  write_all('ZREM', DEADLINES, names)
end

local function write_value(change)
  if change.delete then return remove_values({ change.name }) end
  local name, value = change.name, find_value(change.name)
  value.data, value.count = change.data or value.data, value.count + change.add
  value.version, value.expires_at = value.version + 1, change.keep and now + change.keep
  write('HSET', VALUES, name, cmsgpack.pack(value))
  write('ZADD', NAMES, 0, name)
  if change.keep then return write('ZADD', DEADLINES, value.expires_at, name) end
  write('ZREM', DEADLINES, name)
end

local function write_record(change)
  if change.delete then return write('HDEL', RECORDS, change.name) end
  if change.data then write('HSET', RECORDS, change.name, change.data) end
end

function Values.check(writes)
  if #writes == 0 then return end
  checked_size('HLEN', VALUES, RECORDS)
  checked_size('ZCARD', NAMES, DEADLINES)
  local stale = {}
  for _, change in ipairs(writes) do
    if change.expect and change.expect ~= find_value(change.name).version then
      stale[#stale + 1] = change.name
    end
  end
  if #stale > 0 then refuse('conflict', cjson.encode(stale)) end
end

function Values.write(writes)
  if #writes == 0 then return end
  map(writes, format == 1 and write_record or write_value)
  -- More than were written, so that expired ones never pile up.
  remove_values(call('ZRANGEBYSCORE', DEADLINES, '-inf', now, 'LIMIT', 0, #writes + BATCH))
end

function commands.write()
  Values.check(request.writes)
  Values.write(request.writes)
end

-- Attaches the data of each. In format 1 it gives them all.
function commands.values()
  local found = {}
  for i, name in ipairs(call('HKEYS', RECORDS)) do
    found[i], attachments[i] = { name, 0, 0 }, call('HGET', RECORDS, name)
  end
  for _, start in ipairs(request.prefixes) do
    for _, name in ipairs(call('ZRANGEBYLEX', NAMES, '[' .. start, '(' .. start .. '\255')) do
      local value = find_value(name)
      if value.version > 0 then
        table.insert(found, { name, value.count, value.version })
        table.insert(attachments, value.data)
      end
    end
  end
  return found
end
