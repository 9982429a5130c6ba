-- What every command needs: its request, the clock, and guarded reads and writes.
--
-- scripts.py joins these files into one script, after the constants that Python shares.
-- Redis does not roll a script back, so a command checks all its keys before its first write.

local command_name, prefix = ARGV[1], ARGV[2]
local client = cmsgpack.unpack(ARGV[3])
local request = cmsgpack.unpack(ARGV[4])
local FIRST_PIECE = 5
local STORE = prefix .. 'store'

local commands = {}
local call = redis.call

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local now_ms = math.floor(now * 1000)

-- End the script with a fault that faults.py puts into words.
local function refuse(reason, detail)
  error({ err = 'DUTO ' .. reason .. ' <' .. (detail or '') .. '>' })
end

-- A key's size, by a command that fails if the key has another type.
local function checked_size(command, key)
  local size = redis.pcall(command, key)
  if type(size) == 'table' then
    refuse(size.err:find('WRONGTYPE') and 'foreign' or 'denied', key)
  end
  return size
end

local has_written = false
-- The pipes where messages came or went, at which other clients should look again.
local news = {}

local function write(...)
  has_written = true
  return call(...)
end

-- Lua cannot pass 8,000 arguments at once. Even, so that pairs stay together.
local BITE = 1000

local function write_all(command, key, values)
  for first = 1, #values, BITE do
    write(command, key, unpack(values, first, math.min(first + BITE - 1, #values)))
  end
end

local function read_fields(key, fields)
  local values = {}
  for first = 1, #fields, BITE do
    local bite = call('HMGET', key, unpack(fields, first, math.min(first + BITE - 1, #fields)))
    if #fields <= BITE then return bite end
    for i = 1, #bite do values[first + i - 1] = bite[i] end
  end
  return values
end

local function append_pair(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

-- Fixed width, so that text sorts as the numbers do.
local function sortable(number)
  return string.format('%013x', math.min(number, 2 ^ 52 - 1))
end
