-- Run the command, and tell other clients if messages came or went.

-- A command that the user's ACL lacks would end the script half way.
local function check_permissions()
  for _, needed in ipairs({
    { 'SET', STORE, '' }, { 'GET', STORE }, { 'EXISTS', STORE }, { 'UNLINK', STORE },
    { 'SADD', STORE, '' }, { 'SCARD', STORE }, { 'SMEMBERS', STORE },
    { 'HSET', STORE, '', '' }, { 'HINCRBY', STORE, '', '1' }, { 'HDEL', STORE, '' },
    { 'HGET', STORE, '' }, { 'HMGET', STORE, '' }, { 'HKEYS', STORE }, { 'HLEN', STORE },
    { 'ZADD', STORE, '0', '' }, { 'ZREM', STORE, '' }, { 'ZREMRANGEBYRANK', STORE, '0', '0' },
    { 'ZRANGE', STORE, '0', '0' }, { 'ZRANGEBYLEX', STORE, '-', '+' }, { 'ZCARD', STORE },
    { 'ZRANGEBYSCORE', STORE, '0', '0' }, { 'ZLEXCOUNT', STORE, '-', '+' },
    { 'ZREVRANGEBYLEX', STORE, '+', '-' }, { 'ZSCORE', STORE, '' }, { 'HEXISTS', STORE, '' },
    { 'XADD', STORE, '*', '', '' }, { 'XDEL', STORE, '0' }, { 'XLEN', STORE },
    { 'XRANGE', STORE, '-', '+' }, { 'XREVRANGE', STORE, '+', '-' },
  }) do
    if not redis.acl_check_cmd(unpack(needed)) then refuse('denied', needed[1]) end
  end
end

if client.is_new then check_permissions() end
checked_size('SCARD', PIPES)
Groups.check()
Jobs.check()

local result = commands[command]()
Jobs.commit()
Lanes.line_up()

if has_written and not exists then record_format() end
-- Only a hint: a user whose ACL lacks the channel leaves the others to poll.
if next(news) then
  local words = { client.name }
  for name in pairs(news) do words[#words + 1] = name end
  redis.pcall('PUBLISH', client.channel, table.concat(words, ' '))
end
if records_bytes > 0 then flush_records() end
return { cmsgpack.pack(result or false), attachments }
