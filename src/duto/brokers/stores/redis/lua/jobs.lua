-- Jobs. Each is a field of `jobs`, and has an `expires_at` once it has ended.

local Jobs = {}

local JOBS, REPLIES = prefix .. 'jobs', prefix .. 'replies'
-- A member of the last is a job, a pipe and the ticket of a dead letter.
local JOB_EXPIRIES, JOB_DEATHS = prefix .. 'job_expiries', prefix .. 'job_deaths'

-- The jobs that this command has read, or false, and those of them that it has changed.
local jobs_read, jobs_changed = {}, {}

local function is_job(group)
  return group:sub(-#JOB_SUFFIX) == JOB_SUFFIX
end

local function read_jobs(ids)
  for i, packed in ipairs(read_fields(JOBS, ids)) do
    if jobs_read[ids[i]] == nil then jobs_read[ids[i]] = packed and cmsgpack.unpack(packed) end
  end
end

local function stored_job(id)
  if jobs_read[id] == nil then read_jobs({ id }) end
  return jobs_read[id]
end

local function known_job(id)
  local job = stored_job(id)
  return job and (job.expires_at or math.huge) > now and job
end

local function running_job(id)
  local job = stored_job(id)
  return job and not job.expires_at and job
end

local function add_reply_fields(fields, id, job)
  for number = 1, job and job.replies or 0 do fields[#fields + 1] = number .. ' ' .. id end
  return fields
end

local function remove_jobs(ids)
  local replies = {}
  read_jobs(ids)
  for _, id in ipairs(ids) do add_reply_fields(replies, id, jobs_read[id]) end
  write_all('HDEL', REPLIES, replies)
  write_all('HDEL', JOBS, ids)
  write_all('ZREM', JOB_EXPIRIES, ids)
end

function Jobs.check()
  if call('EXISTS', JOBS, REPLIES, JOB_EXPIRIES, JOB_DEATHS) > 0 then
    checked_size('HLEN', JOBS, REPLIES)
    checked_size('ZCARD', JOB_EXPIRIES, JOB_DEATHS)
  end
end

function Jobs.require_running(jobs)
  local ids, ended = {}, {}
  for id in pairs(jobs) do ids[#ids + 1] = id end
  read_jobs(ids)
  for id, progress in pairs(jobs) do
    local job = running_job(id)
    if not job then
      ended[#ended + 1] = id
    elseif progress ~= '' then
      job.progress, jobs_changed[id] = progress, job
    end
  end
  if #ended > 0 then refuse('conflict', cjson.encode(ended)) end
end

-- Counts its first message. False if the job is known.
function Jobs.open(id, keep)
  if known_job(id) then return false end
  if stored_job(id) then remove_jobs({ id }) end
  jobs_read[id] = { keep = keep, pending = 1 }
  jobs_changed[id] = jobs_read[id]
  return true
end

function Jobs.count(id, more, fault)
  local job = running_job(id)
  if not job then return end
  job.pending, job.fault, jobs_changed[id] = job.pending + more, fault or job.fault, job
  if fault then news[JOB_NEWS] = true end
end

function Jobs.park(id, record)
  local job = running_job(id)
  if not job then return end
  job.replies, jobs_changed[id] = (job.replies or 0) + 1, job
  write('HSET', REPLIES, job.replies .. ' ' .. id, record)
end

local function places_of_death(ids, pipe, ticket)
  return map(ids, function(id) return id .. ' ' .. pipe.name .. ' ' .. ticket end)
end

function Jobs.note_death(ids, pipe, ticket)
  add_places(JOB_DEATHS, places_of_death(ids, pipe, ticket))
  news[JOB_NEWS] = true
end

-- Before these dead letters are removed or revived.
function Jobs.forget_deaths(pipe, tickets)
  if call('EXISTS', JOB_DEATHS) == 0 then return end
  for i, packed in ipairs(read_fields(pipe.deaths, tickets)) do
    local ids = packed and cmsgpack.unpack(packed).jobs
    if ids then write_all('ZREM', JOB_DEATHS, places_of_death(ids, pipe, tickets[i])) end
  end
end

-- Write what has changed, and end the jobs that count none.
function Jobs.commit()
  local records, expiries = {}, {}
  for id, job in pairs(jobs_changed) do
    if job.pending == 0 then
      job.expires_at, news[JOB_NEWS] = now + job.keep, true
      append_pair(expiries, job.expires_at, id)
    end
    append_pair(records, id, cmsgpack.pack(job))
  end
  write_all('HSET', JOBS, records)
  write_all('ZADD', JOB_EXPIRIES, expiries)
end

-- Thousands of jobs may share one.
local deaths_read = {}

local function death_of(id)
  local from, to = '[' .. id .. ' ', '(' .. id .. '!'
  local member = call('ZRANGEBYLEX', JOB_DEATHS, from, to, 'LIMIT', 0, 1)[1]
  if not member then return false end
  local name, ticket = member:match('(%S+) (%S+)$')
  local death = deaths_read[name .. ticket] or read_packed(Pipes.open(name).deaths, ticket)
  deaths_read[name .. ticket] = death
  return { name, death.error, death.traceback }
end

-- Attaches the records of the replies, which name their jobs.
function commands.jobs()
  local found, replies, has_deaths = {}, {}, call('EXISTS', JOB_DEATHS) == 1
  read_jobs(request.ids)
  for _, id in ipairs(request.ids) do
    local job = known_job(id)
    if job then
      local record = { job.pending, job.expires_at ~= nil, job.fault or '', job.progress or '' }
      record[5] = has_deaths and not job.expires_at and death_of(id) or nil
      found[#found + 1] = { id, record }
      if request.with_replies and job.expires_at and not job.fault then
        add_reply_fields(replies, id, job)
      end
    end
  end
  map(read_fields(REPLIES, replies), attach_record)
  return found
end

function commands.cancel_jobs()
  local count = 0
  for _, id in ipairs(request.ids) do
    local job = running_job(id)
    if job then
      write_all('HDEL', REPLIES, add_reply_fields({}, id, job))
      job.replies, count = nil, count + 1
      Jobs.count(id, -job.pending, 'cancelled')
    end
  end
  return count
end

function commands.forget_jobs()
  local expired = call('ZRANGEBYSCORE', JOB_EXPIRIES, '-inf', now, 'LIMIT', 0, EXPIRED_JOBS)
  remove_jobs(expired)
  remove_jobs(request.ids)
  return #expired
end
