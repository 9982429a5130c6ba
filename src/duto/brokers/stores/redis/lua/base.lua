-- What every command needs: its request, the clock, and guarded reads and writes.
--
-- scripts.py joins these files into one script, after the constants that Python shares.
-- Redis does not roll a script back, so a command checks all its keys before its first write.

-- See `_arguments` in client.py.
local request_at = tonumber(ARGV[1])
local packed_request = request_at == #ARGV and ARGV[#ARGV] or table.concat(ARGV, '', request_at)
local client, command, request = unpack((cmsgpack.unpack(packed_request)))
local prefix = client.namespace .. ':'
local STORE = prefix .. 'store'

local commands = {}
local call = redis.call

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- End the script with a fault that faults.py puts into words.
local function refuse(reason, detail)
  error({ err = 'DUTO ' .. reason .. ' <' .. (detail or '') .. '>' })
end

-- Read a key by a command that fails if it has another type.
local function checked(name, key, ...)
  local answer = redis.pcall(name, key, ...)
  if type(answer) == 'table' and answer.err then
    refuse(answer.err:find('WRONGTYPE') and 'foreign' or 'denied', key)
  end
  return answer
end

-- The total size of these keys.
local function checked_size(size_command, ...)
  local total = 0
  for _, key in ipairs({ ... }) do total = total + checked(size_command, key) end
  return total
end

-- A store that does not exist yet is created by the first command that writes.
local versions = checked('HMGET', STORE, 'format', 'oldest_writer')
local exists = versions[1] or call('EXISTS', STORE) == 1
if not (exists or client.create) then refuse('missing') end
local format = exists and (tonumber(versions[1]) or refuse('foreign', STORE)) or FORMAT
local oldest_writer = tonumber(versions[2]) or format
if oldest_writer > FORMAT then refuse('newer', format .. ' ' .. oldest_writer) end

local has_written = false
-- The pipes where messages came or went, at which other clients should look again.
local news = {}

local function write(...)
  has_written = true
  return call(...)
end

local function record_format()
  write('HSET', STORE, 'format', FORMAT, 'oldest_writer', OLDEST_WRITER)
end

-- Lua cannot pass 8,000 arguments at once. Even, so that pairs stay together.
local BATCH = 1000

local function write_all(name, key, values)
  for first = 1, #values, BATCH do
    write(name, key, unpack(values, first, math.min(first + BATCH - 1, #values)))
  end
end

local function read_fields(key, fields)
  local values = {}
  for first = 1, #fields, BATCH do
    local some = call('HMGET', key, unpack(fields, first, math.min(first + BATCH - 1, #fields)))
    if #fields <= BATCH then return some end
    for i = 1, #some do values[first + i - 1] = some[i] end
  end
  return values
end

local function read_packed(key, field)
  local packed = call('HGET', key, field)
  return packed and cmsgpack.unpack(packed)
end

local function map(list, change)
  local changed = {}
  for i = 1, #list do changed[i] = change(list[i]) end
  return changed
end

local function append_pair(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

-- Fixed width, so that text sorts as the numbers do.
local function sortable(number)
  return string.format('%013x', math.min(number, 2 ^ 52 - 1))
end

-- Binary values follow the result as attachments, since cmsgpack has no binary type.
local attachments, records, records_bytes = {}, {}, 0

local function flush_records()
  local header = #records > 1 and struct.pack('>BH', 220, #records)
  table.insert(attachments, header and header .. table.concat(records) or records[1])
  records, records_bytes = {}, 0
end

-- Small records share an attachment, as an array, since the client pays for each. Returns the size.
local function attach_record(record)
  -- Beyond the size of its buffer, table.concat copies everything several times.
  if records_bytes > 0 and records_bytes + #record > 8000 then flush_records() end
  records[#records + 1], records_bytes = record, records_bytes + #record
  return #record
end
