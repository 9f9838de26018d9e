-- A durable job's life. It is ready (it has a `place`), leased (it has a `token`), or delayed.
--
-- Jobs are listed in *runs*, so that short ones share the cost. RUNS has the ids at each place, and those that were
-- leased under each token. READY sorts the places, and LEASES counts the jobs that each token still holds. DUE has
-- the time at which each lease lapses, and at which each job's delay or timeout ends.

local MOST_DEATHS = 3
local ZERO_RANK = 4e15

-- A job that comes back goes ahead of the rest of its run. One that may have killed a replica is listed apart.
local function waiting(job, delay, is_new)
  local place = delay == 0 and (job.deaths and '!' or ' ') .. job.kind .. '\0' .. job.rank .. (is_new and '1' or '0')
  if place and is_new then
    write(RUNS, place, {})
  end
  return with(job, { place = place, not_before = delay > 0 and now + delay, token = false, started = false })
end

local function new_job(terms, delay)
  local order = aging > 0 and now + delay - terms.priority * aging or -terms.priority
  counts.sequence = counts.sequence + 1
  local rank = format('%017d%016d', max(0, min(order + ZERO_RANK, 9e15)), counts.sequence)
  return waiting(with(terms, { rank = rank, attempt = 1 }), delay, true)
end

local function enlist(id, job)
  if job.place then
    local ids = read(RUNS, job.place) or {}
    if #ids == 0 then
      write(READY, job.place, '0')
    end
    ids[#ids + 1], counts.ready = id, counts.ready + 1
    write(RUNS, job.place, ids)
  end
  if job.not_before or job.deadline then
    write(DUE, id, text[min(job.not_before or math.huge, job.deadline or math.huge)])
  end
  has_enlisted = true
  put(id, job)
end

-- Takes the job out of wherever it is.
local function unlist(id, job)
  if job.place then
    local ids, index = read(RUNS, job.place), 1
    while index < #ids and ids[index] ~= id do
      index = index + 1
    end
    table.remove(ids, index)
    counts.ready = counts.ready - 1
    write(RUNS, job.place, ids[1] and ids or false)
    if not ids[1] then
      write(READY, job.place, false)
    end
  elseif job.token then
    local left = read(LEASES, job.token) - 1
    counts.leased = counts.leased - 1
    write(LEASES, job.token, left > 0 and left)
    if left == 0 then
      write(RUNS, job.token, false)
      write(DUE, job.token, false)
    end
  end
  if job.not_before or job.deadline then
    write(DUE, id, false)
  end
end

local function add(id, job, payload)
  counts.jobs, counts.queued_bytes = counts.jobs + 1, counts.queued_bytes + job.bytes
  write(VALUES, id, payload)
  enlist(id, job)
end

local function requeue(id, job, delay, changed)
  unlist(id, job)
  enlist(id, waiting(with(job, changed), delay))
end

local function forget_dead(id)
  local letter = read(DEAD_RECORDS, id)
  counts.dead_bytes = counts.dead_bytes - (letter and unpacked[letter].bytes or 0)
  write(VALUES, 'dead:' .. id, false)
  write(DEAD_RECORDS, id, false)
  write(DEAD, id, false)
end

-- With a `dead_because`, the job is also kept as a dead letter.
local function finish(id, job, ending, envelope, dead_because, message)
  unlist(id, job)
  counts.jobs, counts.queued_bytes = counts.jobs - 1, counts.queued_bytes - job.bytes
  if dead_because then
    forget_dead(id)
    ending.is_dead = true
    counts.sequence, counts.dead_bytes = counts.sequence + 1, counts.dead_bytes + job.bytes
    write(VALUES, 'dead:' .. id, read(VALUES, id))
    write(DEAD_RECORDS, id, pack(with(job, { code = dead_because, message = message, died = now })))
    write(DEAD, id, text[counts.sequence])
    while query('ZCARD', DEAD) > most_dead or counts.dead_bytes > most_queued do
      forget_dead(query('ZRANGE', DEAD, 0, 0)[1])
    end
  end
  settle(id, job, ending, envelope)
end

-- A job that is gated has recorded whether it started.
local function may_have_started(job)
  return job.token and (job.started or not job.is_gated) or false
end

local function cut_short(id, job, code, has_started)
  local started = job.has_run or has_started
  finish(id, job, { code = code, started = started, frees = not started or job.frees_key })
end

-- The job's replica has died or given up on it.
local function recover(id, job, has_died)
  local started, deaths = may_have_started(job), job.started and has_died and (job.deaths or 0) + 1 or job.deaths
  if started and job.is_keyed and job.attempt >= job.attempts then
    finish(id, job, { code = 'outcome_unknown', started = true }, nil, 'outcome_unknown', 'its replica was lost')
  elseif deaths and deaths >= MOST_DEATHS then
    finish(id, job, { code = 'worker_lost', started = true }, nil, 'worker_lost', 'it keeps killing its replica')
  else
    local attempt = job.attempt + (started and job.is_keyed and 1 or 0)
    requeue(id, job, 0, { attempt = attempt, deaths = deaths, has_run = job.has_run or started, is_gated = true })
  end
end

local function attend(id, job)
  if job.deadline and job.deadline <= now then
    cut_short(id, job, 'timeout', may_have_started(job))
  elseif job.token then
    recover(id, job, true)
  else
    requeue(id, job, 0, NOTHING)
  end
end

local function attend_to_what_is_due(most)
  for _, member in ipairs(query('ZRANGE', DUE, 0, text[now], 'BYSCORE', 'LIMIT', 0, most)) do
    -- A token is longer than an id.
    local token = #member > 16 and member or nil
    if token and grace > 0 then
      write(DUE, token, text[now + grace])
    elseif most > 0 then
      local ids = token and read(RUNS, token) or { member }
      write(DUE, member, false)
      prefetch(RECORDS, ids)
      for _, id in ipairs(ids) do
        local job = get(id)
        if job and job.kind and job.token == token then
          attend(id, job)
        end
      end
      most = most - #ids
    end
  end
end

