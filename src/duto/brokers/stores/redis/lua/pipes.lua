-- A pipe's keys, and the names of its messages.
--
-- A ticket names a record, which is one message or a bundle of them: a letter for the priority,
-- the first sequence number, then how many messages. Each state is a sorted set whose scores are
-- all 0, so its members sort as text. Each member, or "place", ends with the ticket.

local Pipes = {}

local PIPES, GROUPS = prefix .. 'pipes', prefix .. 'groups'
local TICKET_LENGTH = 16
-- Divides the places in `delayed` whose time has come from the others.
local DUE_BY_NOW = '(' .. sortable(math.floor(now * 1000) + 1)
local KEYS_OF_A_PIPE = {
  'state', 'messages', 'ready', 'in_flight',
  'delayed', 'held', 'dead', 'order', 'marks', 'keys', 'dues', 'calls', 'deaths', 'costs',
}

-- Only a pipe that is fair, or has been sent a debounced message, has these.
local RARE_SETS = { 'by_lane', 'line', 'resting', 'empty_lanes' }
local RARE_HASHES = { 'lanes', 'debounced' }

local function new_ticket(priority, sequence, count)
  return string.format('%c%013x%02x', 104 - priority, sequence, count) -- "a" is 7, "h" is 0.
end

local function priority_of(ticket)
  return 104 - ticket:byte()
end

local function sequence_of(ticket)
  return tonumber(ticket:sub(2, -3), 16)
end

local function count_of(ticket)
  return tonumber(ticket:sub(-2), 16)
end

local function count_all(tickets)
  local count = 0
  for i = 1, #tickets do count = count + count_of(tickets[i]) end
  return count
end

local function ticket_at(place)
  return place:sub(-TICKET_LENGTH)
end

local function place_by_arrival(ticket)
  return ticket:sub(2, -3) .. ticket
end

local function due_at(place)
  return tonumber(place:sub(1, -TICKET_LENGTH - 1), 16)
end

local function add_places(set, places)
  local scored = {}
  for i = 1, #places do scored[2 * i - 1], scored[2 * i] = '0', places[i] end
  write_all('ZADD', set, scored)
end

-- Keys that only some messages need. Most pipes have none, which one command can tell.
local function side_hashes(pipe)
  return pipe.marks, pipe.keys, pipe.dues, pipe.calls, pipe.deaths, pipe.costs
end

-- Check the type of each key. Returns how many records have a place, and how many are stored.
local function count_records(pipe)
  local placed = checked_size('ZCARD', pipe.ready, pipe.in_flight)
  if call('EXISTS', pipe.delayed, pipe.held, pipe.dead, pipe.order, side_hashes(pipe)) > 0 then
    placed = placed + checked_size('ZCARD', pipe.delayed, pipe.held, pipe.dead)
    checked_size('ZCARD', pipe.order)
    checked_size('HLEN', side_hashes(pipe))
    if call('EXISTS', pipe.calls) > call('EXISTS', GROUPS) then
      refuse('damaged', GROUPS .. ' and ' .. pipe.base .. '*')
    end
  end
  return placed, checked_size('HLEN', pipe.messages)
end

local function open_rare_keys(pipe)
  for size_command, names in pairs({ ZCARD = RARE_SETS, HLEN = RARE_HASHES }) do
    for _, name in ipairs(names) do
      pipe[name] = pipe.base .. name
      checked(size_command, pipe[name])
    end
  end
end

local opened = {}

-- Check a pipe's keys and read its settings. The first call must precede all writes.
function Pipes.open(name)
  if opened[name] then return opened[name] end
  local pipe, keys = { name = name, base = prefix .. 'pipe:' .. name .. ':' }, {}
  for i, key in ipairs(KEYS_OF_A_PIPE) do
    pipe[key] = pipe.base .. key
    keys[i] = pipe[key]
  end
  local state = checked(
    'HMGET', pipe.state, 'sequence', 'largest', 'ordered', 'size', 'fair', 'debounces')
  pipe.is_empty = (tonumber(state[4]) or 0) == 0
  -- An empty pipe has no key but the first, which one command can tell.
  if not pipe.is_empty or call('EXISTS', unpack(keys, 2)) > 0 then
    local placed, stored = count_records(pipe)
    if placed ~= stored or pipe.is_empty ~= (placed == 0) then
      refuse('damaged', pipe.base .. '*')
    end
  end
  pipe.is_listed = state[1] and true
  pipe.sequence = tonumber(state[1]) or 0
  pipe.largest = pipe.is_empty and 1 or tonumber(state[2])
  pipe.is_ordered = state[3] == '1'
  pipe.is_fair, pipe.debounces = state[5] == '1', state[6]
  if pipe.is_fair or pipe.debounces then open_rare_keys(pipe) end
  opened[name] = pipe
  return pipe
end

-- As `open`, and list the pipe if it is new.
function Pipes.use(name)
  local pipe = Pipes.open(name)
  if not pipe.is_listed then
    write('SADD', PIPES, name)
    write('HSET', pipe.state, 'sequence', 0)
    pipe.is_listed = true
  end
  return pipe
end

-- The first of `count` numbers, for messages or a lane's turn, behind all that the pipe has.
function Pipes.next_number(pipe, count)
  pipe.sequence = write('HINCRBY', pipe.state, 'sequence', count)
  return pipe.sequence - count + 1
end

-- How many records can be fetched at once without going far past the size of a claim.
function Pipes.page_length(pipe)
  return math.max(1, math.min(BATCH, math.floor(CLAIM_BYTES / pipe.largest)))
end

-- Bundles hide how many messages are ready or in flight, so `state` counts all and the latter.
function Pipes.depth(name)
  local pipe = Pipes.open(name)
  local counts = call('HMGET', pipe.state, 'size', 'in_flight')
  local depth = {
    held = call('ZCARD', pipe.held),
    delayed = call('ZLEXCOUNT', pipe.delayed, DUE_BY_NOW, '+'),
    in_flight = tonumber(counts[2]) or 0,
    dead = call('ZCARD', pipe.dead),
  }
  local others = depth.held + depth.delayed + depth.in_flight + depth.dead
  depth.ready = (tonumber(counts[1]) or 0) - others
  return depth
end
