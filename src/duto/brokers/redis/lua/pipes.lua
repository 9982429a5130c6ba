-- A pipe's keys, and the names of its messages.
--
-- A ticket names a message within its pipe: a letter for the priority, then a sequence number.
-- Waiting messages are in sorted sets whose scores are all 0, so their members sort as text.
-- Each member, or "place", ends with the ticket.

local Pipes = {}

local PIPES = prefix .. 'pipes'
local TICKET_LENGTH = 14
local STATES = { 'ready', 'delayed', 'held', 'in_flight', 'dead' }
local HASHES = { 'state', 'messages', 'marks', 'keys', 'dues', 'calls', 'deaths' }

local function new_ticket(priority, sequence)
  return string.format('%c%013x', 104 - priority, sequence) -- "a" is priority 7, "h" is 0.
end

local function ticket_at(place)
  return place:sub(-TICKET_LENGTH)
end

local function place_by_arrival(ticket)
  return ticket:sub(2) .. ticket
end

local function place_by_due(ticket, due)
  return sortable(due) .. ticket
end

local function due_at(place)
  return tonumber(place:sub(1, -TICKET_LENGTH - 1), 16)
end

-- Bounds the places in `delayed` whose time has come.
local DUE_BY_NOW = '(' .. sortable(now_ms + 1)

-- A stored message is the MessagePack array [sent_at, envelope]. This is all but the envelope.
local STAMP = '\146\203' .. struct.pack('>d', now)

function Pipes.key(name, part)
  return prefix .. 'pipe:' .. name .. ':' .. part
end

local opened = {}

-- Check a pipe's keys and read its settings. The first call must precede all writes.
function Pipes.open(name)
  if opened[name] then return opened[name] end
  local pipe, base = { name = name }, Pipes.key(name, '')
  local placed, sizes = 0, {}
  for _, state in ipairs(STATES) do
    pipe[state] = base .. state
    placed = placed + checked_size('ZCARD', pipe[state])
  end
  for _, hash in ipairs(HASHES) do
    pipe[hash] = base .. hash
    sizes[hash] = checked_size('HLEN', pipe[hash])
  end
  pipe.order = base .. 'order'
  checked_size('ZCARD', pipe.order)
  if placed ~= sizes.messages or (placed > 0 and sizes.state == 0) then
    refuse('damaged', base .. '*')
  end
  local state = call('HMGET', pipe.state, 'sequence', 'largest', 'ordered')
  pipe.is_listed = state[1] ~= false
  pipe.sequence = tonumber(state[1]) or 0
  pipe.largest = placed > 0 and tonumber(state[2]) or 1
  pipe.is_ordered = state[3] == '1'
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

-- How many messages can be fetched at once without going far past the size of a claim.
function Pipes.bite(pipe)
  return math.max(1, math.min(BITE, math.floor(CLAIM_BYTES / pipe.largest)))
end

function Pipes.depth(pipe)
  local due = call('ZLEXCOUNT', pipe.delayed, '-', DUE_BY_NOW)
  return {
    ready = call('ZCARD', pipe.ready) + due,
    held = call('ZCARD', pipe.held),
    delayed = call('ZCARD', pipe.delayed) - due,
    in_flight = call('ZCARD', pipe.in_flight),
    dead = call('ZCARD', pipe.dead),
  }
end
