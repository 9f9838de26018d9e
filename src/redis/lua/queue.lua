-- The operations on durable jobs.

local LONGEST_RUN = 64
local STORED = { 'stored' }
-- By priority: the record that the last job got, and the terms that it came from.
local last_added = {}

function operations.enqueue(fingerprint, kind, bytes, priority, delay, timeout, attempts, backoff, frees_key)
  local is_keyed = fingerprint ~= '' or nil
  local terms = {
    fingerprint = fingerprint, kind = kind, bytes = tonumber(bytes), priority = tonumber(priority),
    attempts = tonumber(attempts), backoff = backoff, is_keyed = is_keyed, is_gated = is_keyed,
    frees_key = frees_key ~= '' or nil, deadline = timeout ~= '' and now + timeout or nil,
  }
  -- Without a key, the id is random, so a record is this same job's from an earlier try.
  local find = is_keyed and taken or get
  return function(id, payload)
    local record = find(id)
    if record and record.fingerprint ~= fingerprint then
      return { 'reused' }
    elseif record then
      -- A replica's own job that has not started may yet give the key up.
      return { (record.kind or record.ended or record.started) and 'known' or 'claimed' }
    elseif counts.jobs - counts.leased >= capacity or counts.queued_bytes + terms.bytes > most_queued then
      return { 'queue_full' }
    elseif no_room_for_a_record() then
      return no_room_for_a_record()
    end
    local last = last_added[priority]
    if not (last and last.terms == terms and last.job.place and last.count < LONGEST_RUN) then
      last = { terms = terms, job = new_job(terms, tonumber(delay)), count = 0 }
      last_added[priority] = last
    end
    last.count = last.count + 1
    add(id, last.job, payload)
    return STORED
  end
end

-- The first `most` jobs of these kinds. Of those that may have killed a replica it gives one at most,
-- so that the innocent do not die with the guilty.
local function first_ready(kinds, most, may_take_suspect)
  local places, digits, lists, ids = {}, {}, 0, {}
  for _, kind in ipairs(kinds) do
    for prefix, limit in pairs({ [' '] = most, ['!'] = may_take_suspect and 1 or nil }) do
      local list = query('ZRANGE', READY, '[' .. prefix .. kind .. '\0', '(' .. prefix .. kind .. '\1', 'BYLEX', 'LIMIT', 0, limit)
      lists = lists + min(#list, 1)
      for _, place in ipairs(list) do
        places[#places + 1], digits[place] = place, sub(place, #kind + 3)
      end
    end
  end
  -- By the digits alone, since Lua compares other bytes by the locale.
  if lists > 1 then
    table.sort(places, function(a, b) return digits[a] < digits[b] end)
  end
  for _, place in ipairs(places) do
    local room = most - #ids
    if sub(place, 1, 1) == '!' then
      room, may_take_suspect = may_take_suspect and min(room, 1) or 0, false
    end
    local run = room > 0 and read(RUNS, place) or NOTHING
    for index = 1, min(room, #run) do
      ids[#ids + 1] = run[index]
    end
  end
  return ids
end

local function described(job)
  local left = job.deadline and text[max(job.deadline - now, 0)] or ''
  local flags = (job.is_gated and 'g' or '') .. (job.deaths and 's' or '')
  -- With what it has gained by waiting, or the replica would put it behind the others again.
  local priority = aging > 0 and max(job.priority, math.floor((now + ZERO_RANK - sub(job.rank, 1, 17)) / aging)) or job.priority
  return pack({ text[job.attempt], text[job.attempts], text[min(priority, 2 ^ 31 - 1)], job.backoff, left, flags })
end

-- Leases jobs. The reply says whether more may be ready, and then has each one's id, description and payload.
function operations.take(token, most, may_take_suspect, ...)
  local kinds, description = { ... }, remembered(described)
  local leased = remembered(function(job) return with(job, { place = false, token = token }) end)
  return function()
    local first, ids, bytes = first_ready(kinds, tonumber(most), may_take_suspect ~= ''), {}, 0
    prefetch(RECORDS, first)
    while bytes < 2 ^ 24 and first[#ids + 1] do
      local id = first[#ids + 1]
      ids[#ids + 1], bytes = id, bytes + read(RECORDS, id).bytes
    end
    local fields = { (#first == tonumber(most) or #ids < #first) and '1' or '' }
    prefetch(VALUES, ids)
    for index, id in ipairs(ids) do
      local job = read(RECORDS, id)
      unlist(id, job)
      put(id, leased[job])
      fields[3 * index - 1], fields[3 * index], fields[3 * index + 1] = id, description[job], field(read(VALUES, id))
    end
    if ids[1] then
      counts.leased = counts.leased + #ids
      write(RUNS, token, ids)
      write(LEASES, token, #ids)
      write(DUE, token, text[now + lease])
    end
    return fields
  end
end

-- Extends the lease on a key or a job. With `starts`, also records that its work is about to start.
function operations.renew(token, starts)
  return function(id)
    local record = owned(id, token)
    if not record then
      return { 'lost' }
    elseif not record.kind then
      extend(id, record, starts)
    else
      write(DUE, token, text[now + lease])
      if starts ~= '' then
        put(id, with(record, { started = true }))
      end
    end
    return { 'held' }
  end
end

-- What became of a leased job's run. A replica that has lost the lease is ignored.
function operations.report(token, verdict, detail, more)
  return function(id, envelope)
    local job = owned(id, token)
    if not job then
      return
    elseif verdict == 'done' then
      finish(id, job, nil, envelope)
    elseif verdict == 'unstarted' then
      requeue(id, job, 0, NOTHING)
    elseif verdict == 'interrupted' then
      recover(id, job, false)
    elseif verdict == 'retry' then
      requeue(id, job, tonumber(detail), { attempt = job.attempt + 1, has_run = true })
    elseif verdict == 'dead' then
      finish(id, job, { frees = job.frees_key }, envelope, detail, more)
    else
      cut_short(id, job, detail, more ~= '')
    end
  end
end

function operations.cancel()
  return function(id)
    local record = get(id)
    if record and record.kind then
      cut_short(id, record, 'cancelled', may_have_started(record))
    end
    return { record and 'known' or 'unknown' }
  end
end

function operations.dead_letters(most)
  return function()
    local fields = {}
    for _, id in ipairs(query('ZRANGE', DEAD, 0, most - 1, 'REV')) do
      local job = unpacked[read(DEAD_RECORDS, id)]
      for _, value in ipairs({ id, job.kind, text[job.attempt], job.code, job.message, text[now - job.died] }) do
        fields[#fields + 1] = value
      end
    end
    return fields
  end
end

function operations.retry_dead()
  return function(id)
    local letter, record = read(DEAD_RECORDS, id), get(id)
    if not letter then
      return { 'unknown' }
    elseif record and not record.is_dead then
      return { 'reused' }
    elseif counts.jobs - counts.leased >= capacity then
      return { 'queue_full' }
    end
    local afresh = { code = false, message = false, died = false, deaths = false, deadline = false, has_run = true }
    local job, payload = new_job(with(unpacked[letter], afresh), 0), read(VALUES, 'dead:' .. id)
    last_added = {}
    forget_dead(id)
    forget(id)
    add(id, job, payload)
    return STORED
  end
end

