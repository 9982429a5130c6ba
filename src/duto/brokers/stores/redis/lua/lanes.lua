-- The keys of fair pipes and their turns. Messages stay where they are in any pipe, and `by_lane`
-- lists the ready ones again. A lane is worked out afresh whenever its messages change, and is
-- then in `line`, `resting` until its rate allows more, in `empty_lanes` until it can be forgotten,
-- or in none of them. So a claim reads only lanes that can give it something.

local Lanes = {}

local KEYLESS = ''

-- The lanes that this command has changed, by pipe and name.
local touched = {}

local function touch(pipe, name)
  touched[pipe] = touched[pipe] or {}
  local lane = touched[pipe][name] or read_packed(pipe.lanes, name)
    or { size = 0, in_flight = 0, turn = 0, spent_until = 0 }
  touched[pipe][name] = lane
  return lane
end

local function lanes_of(pipe, tickets)
  return map(read_fields(pipe.keys, tickets), function(key) return key and '=' .. key or KEYLESS end)
end

-- Add to the `size` or the `in_flight` of each ticket's lane.
function Lanes.count(pipe, tickets, field, change)
  if not pipe.is_fair then return end
  for _, name in ipairs(lanes_of(pipe, tickets)) do
    local lane = touch(pipe, name)
    lane[field] = lane[field] + change
  end
end

function Lanes.set_ready(pipe, tickets, are_ready)
  if not pipe.is_fair then return end
  local places = {}
  for i, name in ipairs(lanes_of(pipe, tickets)) do
    touch(pipe, name)
    places[i] = name .. '\0' .. tickets[i]
  end
  if are_ready then add_places(pipe.by_lane, places) else write_all('ZREM', pipe.by_lane, places) end
end

local function first_ready(pipe, name)
  local from, to = '[' .. name .. '\0', '(' .. name .. '\1'
  local place = call('ZRANGEBYLEX', pipe.by_lane, from, to, 'LIMIT', 0, 1)[1]
  return place and ticket_at(place)
end

-- Which of the pipe's sets the lane belongs in, with its score and its place there.
local function standing(pipe, name, lane)
  if lane.size == 0 then return 'empty_lanes', lane.spent_until + RATE_BURST_SECONDS, name end
  local ticket = lane.in_flight < (lane.limit or math.huge) and first_ready(pipe, name)
  if not ticket then return nil end
  if lane.spent_until > now then return 'resting', lane.spent_until, name end
  return 'line', 0, ticket:sub(1, 1) .. sortable(math.max(lane.turn, sequence_of(ticket))) .. name
end

function Lanes.line_up()
  for pipe, lanes in pairs(touched) do
    for name, lane in pairs(lanes) do
      local set, score, place = standing(pipe, name, lane)
      if lane.set then write('ZREM', pipe[lane.set], lane.place) end
      if set == 'empty_lanes' and score <= now then
        write('HDEL', pipe.lanes, name)
      else
        if set then write('ZADD', pipe[set], score, place) end
        lane.set, lane.place = set, place
        write('HSET', pipe.lanes, name, cmsgpack.pack(lane))
      end
    end
  end
  touched = {}
end

function Lanes.wake(pipe)
  for _, set in ipairs({ pipe.resting, pipe.empty_lanes }) do
    for _, name in ipairs(call('ZRANGEBYSCORE', set, '-inf', now, 'LIMIT', 0, LANES_A_CLAIM)) do
      touch(pipe, name)
    end
  end
  Lanes.line_up()
end

function Lanes.rested_at(pipe)
  return tonumber(call('ZRANGE', pipe.resting, 0, 0, 'WITHSCORES')[2])
end

-- Two functions for one claim. The first gives the ticket whose turn it is, and the second takes it.
function Lanes.dealer(pipe, claim)
  local passed, name = 0, nil
  local function offer()
    while true do
      local place = call('ZRANGE', pipe.line, passed, passed)[1]
      if not place then return nil end
      name = place:sub(2 + #sortable(0))
      -- A lane in line has no room only if the limit is lower than at its last turn.
      local limit = name ~= KEYLESS and claim.limit_per_key
      if not limit or read_packed(pipe.lanes, name).in_flight < limit then
        return first_ready(pipe, name)
      end
      passed = passed + 1
    end
  end
  local function take(ticket, cost)
    local lane = touch(pipe, name)
    write('ZREM', pipe.by_lane, name .. '\0' .. ticket)
    lane.turn, lane.in_flight = Pipes.next_number(pipe, 1), lane.in_flight + 1
    if name ~= KEYLESS then lane.limit = claim.limit_per_key end
    if name ~= KEYLESS and claim.rate_per_key then
      local start = math.max(lane.spent_until, now - RATE_BURST_SECONDS)
      lane.spent_until = start + cost / claim.rate_per_key
    end
    Lanes.line_up()
  end
  return offer, take
end
