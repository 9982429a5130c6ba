-- Changing the format. Messages are stored as in format 1, so their number does not matter.

function commands.upgrade()
  if format >= FORMAT then return true end
  if #Leases.live_runners() > 0 then return false end
  local writes = map(call('HKEYS', RECORDS), function(name)
    return { name = name, data = call('HGET', RECORDS, name), add = 0 }
  end)
  Values.check(writes)
  map(writes, write_value)
  write('UNLINK', RECORDS)
  record_format()
  return true
end

function commands.format()
  return format
end
