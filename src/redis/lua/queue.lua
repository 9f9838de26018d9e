
-- Durable jobs. One is ready (it has a `place` in READY), leased (it has a `token`), or delayed. DUE has the
-- time at which each next needs attention.

local MOST_DEATHS = 3
local ZERO_RANK = 4e15

local function schedule(id, job)
  local time = job.token and job.lease or min(job.not_before or math.huge, job.deadline or math.huge)
  if time < math.huge then
    write(DUE, id, text(time))
  end
  put(id, job)
end

-- Takes the job out of wherever it is.
local function unlist(id, job)
  if job.place then
    write(READY, job.place, false)
  elseif job.token then
    counts.leased = counts.leased - 1
  end
  if not job.place or job.deadline then
    write(DUE, id, false)
  end
  job.place, job.token, job.lease, job.not_before, job.started = nil, nil, nil, nil, nil
end

-- READY is sorted by its members. One that may have killed a replica is listed apart.
local function enlist(id, job, delay)
  if delay > 0 then
    job.not_before = now + delay
  else
    job.place = (job.deaths and '!' or ' ') .. job.kind .. '\0' .. job.rank .. id
    write(READY, job.place, '0')
  end
  has_work = true
  schedule(id, job)
end

local function add(id, job, payload, delay)
  local order = aging > 0 and now + delay - job.priority * aging or -job.priority
  counts.sequence, counts.jobs, counts.queued_bytes = counts.sequence + 1, counts.jobs + 1, counts.queued_bytes + #payload
  job.rank = format('%017d%016d', max(0, min(order + ZERO_RANK, 9e15)), counts.sequence)
  job.attempt, job.bytes = 1, #payload
  write(PAYLOADS, id, payload)
  enlist(id, job, delay)
end

local function forget_dead(id)
  local packed = read(DEAD_RECORDS, id)
  counts.dead_bytes = counts.dead_bytes - (packed and unpack_record(packed).bytes or 0)
  write(PAYLOADS, 'dead:' .. id, false)
  write(DEAD_RECORDS, id, false)
  write(DEAD, id, false)
end

-- With a `dead_because`, the job is also kept as a dead letter.
local function finish(id, job, ending, envelope, dead_because, message)
  unlist(id, job)
  counts.jobs, counts.queued_bytes = counts.jobs - 1, counts.queued_bytes - job.bytes
  if dead_because then
    forget_dead(id)
    counts.sequence, counts.dead_bytes = counts.sequence + 1, counts.dead_bytes + job.bytes
    job.code, job.message, job.died = dead_because, message, now
    write(PAYLOADS, 'dead:' .. id, read(PAYLOADS, id))
    write(DEAD_RECORDS, id, pack(job))
    write(DEAD, id, text(counts.sequence))
    while query('ZCARD', DEAD) > most_dead or counts.dead_bytes > most_queued do
      forget_dead(query('ZRANGE', DEAD, 0, 0)[1])
    end
  end
  write(PAYLOADS, id, false)
  settle(id, job, ending, envelope)
end

local function cut_short(id, job, code)
  local started = job.has_run or job.token and (job.started or not job.is_gated)
  finish(id, job, { code = code, started = started or nil, frees = not started or job.frees_key })
end

-- The job's replica has died or given up on it. A job that is gated has recorded whether it started.
local function recover(id, job, has_died)
  local started = job.started or not job.is_gated
  if started and job.is_keyed and job.attempt >= job.attempts then
    return finish(id, job, { code = 'outcome_unknown', started = true }, nil, 'outcome_unknown', 'its replica was lost')
  end
  if job.started and has_died then
    job.deaths = (job.deaths or 0) + 1
    if job.deaths >= MOST_DEATHS then
      return finish(id, job, { code = 'worker_lost', started = true }, nil, 'worker_lost', 'it keeps killing its replica')
    end
  end
  job.attempt = job.attempt + (started and job.is_keyed and 1 or 0)
  job.has_run, job.is_gated = job.has_run or started or nil, true
  unlist(id, job)
  enlist(id, job, 0)
end

local function attend(id)
  local job = get(id)
  if not job or not job.kind then
    write(DUE, id, false)
  elseif job.token and not has_lapsed(job) then
    job.lease = now + grace
    schedule(id, job)
  elseif job.deadline and job.deadline <= now then
    cut_short(id, job, 'timeout')
  elseif job.token then
    recover(id, job, true)
  else
    unlist(id, job)
    enlist(id, job, 0)
  end
end

function operations.enqueue(id, fingerprint, kind, priority, delay, timeout, attempts, backoff, frees_key, payload)
  -- Without a key, the id is random, so a record is this same job's from an earlier try.
  local record = (fingerprint ~= '' and taken or get)(id)
  if record then
    return { record.fingerprint == fingerprint and 'stored' or 'reused' }
  elseif counts.jobs - counts.leased >= capacity or counts.queued_bytes + #payload > most_queued then
    return { 'queue_full' }
  elseif not has_room_for_a_record() then
    return { 'ledger_full' }
  end
  local is_keyed = fingerprint ~= '' or nil
  local job = {
    fingerprint = fingerprint, kind = kind, priority = tonumber(priority), attempts = tonumber(attempts), backoff = backoff,
    is_keyed = is_keyed, is_gated = is_keyed, frees_key = frees_key ~= '' or nil,
    deadline = timeout ~= '' and now + timeout or nil,
  }
  add(id, job, payload, tonumber(delay))
  return { 'stored' }
end

-- Leases the first `most` jobs of these kinds. Of those that may have killed a replica it takes one at most,
-- so that the innocent do not die with the guilty.
function operations.take(token, most, may_take_suspect, ...)
  local places, lists, taken_jobs, bytes = {}, 0, {}, 0
  for _, kind in ipairs({ ... }) do
    for prefix, limit in pairs({ [' '] = most, ['!'] = may_take_suspect ~= '' and 1 or nil }) do
      local list = query('ZRANGE', READY, '[' .. prefix .. kind .. '\0', '(' .. prefix .. kind .. '\1', 'BYLEX', 'LIMIT', 0, limit)
      lists = lists + min(#list, 1)
      for _, place in ipairs(list) do
        places[#places + 1] = sub(place, #kind + 3)
      end
    end
  end
  -- By the digits alone, since Lua compares other bytes by the locale.
  if lists > 1 then
    table.sort(places, function(a, b) return sub(a, 1, 33) < sub(b, 1, 33) end)
  end
  local ids = {}
  for index = 1, min(#places, tonumber(most)) do
    ids[index] = sub(places[index], 34)
  end
  prefetch(RECORDS, ids)
  for _, id in ipairs(ids) do
    local job = get(id)
    if bytes < 2 ^ 24 and (not job.deaths or may_take_suspect ~= '') then
      may_take_suspect, bytes = job.deaths and '' or may_take_suspect, bytes + job.bytes
      unlist(id, job)
      job.token, job.lease, counts.leased = token, now + lease, counts.leased + 1
      schedule(id, job)
      local left = job.deadline and text(max(job.deadline - now, 0)) or ''
      local flags = (job.is_gated and 'g' or '') .. (job.deaths and 's' or '')
      -- With what it has gained by waiting, or the replica would put it behind the others again.
      local priority = aging > 0 and max(job.priority, math.floor((now + ZERO_RANK - sub(job.rank, 1, 17)) / aging)) or job.priority
      local last = #taken_jobs
      taken_jobs[last + 1], taken_jobs[last + 2], taken_jobs[last + 3] = id, text(job.attempt), text(job.attempts)
      taken_jobs[last + 4], taken_jobs[last + 5] = text(min(priority, 2 ^ 31 - 1)), job.backoff
      taken_jobs[last + 6], taken_jobs[last + 7], taken_jobs[last + 8] = left, flags, read(PAYLOADS, id)
    end
  end
  return taken_jobs
end

-- Extends the lease on a key or a job. With `starts`, also records that its work is about to start.
function operations.renew(id, token, starts)
  local record = owned(id, token)
  if not record then
    return { 'lost' }
  end
  record.started, record.lease = record.started or starts ~= '' or nil, now + lease
  if record.kind then
    schedule(id, record)
  else
    extend(id, record)
  end
  return { 'held' }
end

-- What became of a leased job's run. A replica that has lost the lease is ignored.
function operations.report(id, token, verdict, detail, envelope, message)
  local job = owned(id, token)
  if not job then
    return {}
  elseif verdict == 'unstarted' then
    unlist(id, job)
    enlist(id, job, 0)
  elseif verdict == 'interrupted' then
    recover(id, job, false)
  elseif verdict == 'retry' then
    job.attempt, job.has_run = job.attempt + 1, true
    unlist(id, job)
    enlist(id, job, tonumber(detail))
  elseif verdict == 'dead' then
    finish(id, job, { frees = job.frees_key }, envelope, detail, message)
  elseif verdict == 'cut_short' then
    job.is_gated, job.started = true, envelope ~= '' or nil
    cut_short(id, job, detail)
  else
    finish(id, job, {}, envelope)
  end
  return {}
end

function operations.cancel(id)
  local record = get(id)
  if record and record.kind then
    cut_short(id, record, 'cancelled')
  end
  return { record and 'known' or 'unknown' }
end

function operations.dead_letters(most)
  local fields = {}
  for _, id in ipairs(query('ZRANGE', DEAD, 0, most - 1, 'REV')) do
    local job = unpack_record(read(DEAD_RECORDS, id))
    for _, field in ipairs({ id, job.kind, text(job.attempt), job.code, job.message, text(now - job.died) }) do
      fields[#fields + 1] = field
    end
  end
  return fields
end

function operations.retry_dead(id)
  local packed, record = read(DEAD_RECORDS, id), get(id)
  if not packed then
    return { 'unknown' }
  elseif record and not record.ended then
    return { 'reused' }
  elseif counts.jobs - counts.leased >= capacity then
    return { 'queue_full' }
  end
  local job, payload = unpack_record(packed), read(PAYLOADS, 'dead:' .. id)
  job.code, job.message, job.died, job.deaths, job.deadline, job.has_run = nil, nil, nil, nil, nil, true
  forget_dead(id)
  forget(id)
  add(id, job, payload, 0)
  return { 'stored' }
end
