-- Messages that a later one of their key may replace. `debounced` has the ticket, the due time and
-- the start of the chain for each such key. An entry goes when its message is claimed or removed.

local Debounce = {}

function Debounce.would_replace(pipe, key)
  return pipe.debounces and call('HEXISTS', pipe.debounced, key) == 1
end

-- Before the first write.
function Debounce.check(pipe)
  if format == 1 then refuse('too_old', 'debounce messages') end
  if not pipe.debounced then open_rare_keys(pipe) end
end

function Debounce.add(pipe, new)
  if not pipe.debounces then pipe.debounces = write('HSET', pipe.state, 'debounces', 1) end
  local old = read_packed(pipe.debounced, new.key)
  local since = old and old.since or now
  if old then
    if Order.is_last(pipe, new.key, old.ticket) then new.number = sequence_of(old.ticket) end
    write('ZREM', pipe.ready, old.ticket)
    write('ZREM', pipe.delayed, sortable(old.due) .. old.ticket)
    write('ZREM', pipe.held, place_by_arrival(old.ticket))
    Queue.forget(pipe, { old.ticket })
  end
  new.due = math.ceil(1000 * math.min(now + new.debounce, since + LONGEST_DEBOUNCE * new.debounce))
  local entry = { ticket = Queue.add(pipe, { new })[1], due = new.due, since = since }
  write('HSET', pipe.debounced, new.key, cmsgpack.pack(entry))
end
