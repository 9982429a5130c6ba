-- Check the store, run the command, and tell other clients if messages came or went.

local function check_format()
  if checked_size('HLEN', STORE) == 0 then
    if not client.create then refuse('missing') end
    return false
  end
  local format = tonumber(call('HGET', STORE, 'format'))
  if not format then refuse('foreign', STORE) end
  if format > FORMAT then refuse('newer', format) end
  return true
end

-- A command that the user's ACL lacks would end the script half way.
local function check_permissions()
  for _, command in ipairs({
    { 'SET', STORE, '' }, { 'GET', STORE }, { 'EXISTS', STORE }, { 'UNLINK', STORE },
    { 'SADD', STORE, '' }, { 'SCARD', STORE }, { 'SMEMBERS', STORE },
    { 'HSET', STORE, '', '' }, { 'HINCRBY', STORE, '', '1' }, { 'HDEL', STORE, '' },
    { 'HGET', STORE, '' }, { 'HMGET', STORE, '' }, { 'HGETALL', STORE }, { 'HLEN', STORE },
    { 'ZADD', STORE, '0', '' }, { 'ZREM', STORE, '' }, { 'ZREMRANGEBYRANK', STORE, '0', '0' },
    { 'ZRANGE', STORE, '0', '0' }, { 'ZRANGEBYLEX', STORE, '-', '+' }, { 'ZCARD', STORE },
    { 'ZRANGEBYSCORE', STORE, '0', '0' }, { 'ZLEXCOUNT', STORE, '-', '+' },
    { 'ZREVRANGEBYLEX', STORE, '+', '-' },
    { 'XADD', STORE, '*', '', '' }, { 'XDEL', STORE, '0' }, { 'XLEN', STORE },
    { 'XRANGE', STORE, '-', '+' }, { 'XREVRANGE', STORE, '+', '-' },
  }) do
    if not redis.acl_check_cmd(unpack(command)) then refuse('denied', command[1]) end
  end
end

if client.is_new then check_permissions() end
local exists = check_format()
checked_size('SCARD', PIPES)
Groups.check()

local result = commands[command_name]()

if has_written and not exists then write('HSET', STORE, 'format', FORMAT) end
-- Only a hint: a user whose ACL lacks the channel leaves the others to poll.
if next(news) then
  local words = { client.name }
  for name in pairs(news) do words[#words + 1] = name end
  redis.pcall('PUBLISH', client.channel, table.concat(words, ' '))
end
return Blobs.reply(result or false)
