-- Records.
--
-- An id has one record. It is a key that a replica has claimed, or a durable job (it has a `kind`), or either of
-- those once it has `ended`. Ids share records, so none is ever changed in place. VALUES has a job's payload, and
-- then its outcome. Times are milliseconds on Redis's own clock.
--
-- `operations[name]` takes an operation's terms and gives a function of its id and its value, so that what follows
-- from the terms is worked out once for a batch.

local FORMAT = '1'

local channel = ARGV[1]
local lease, ttl, most_keys, most_kept, capacity, most_queued, most_dead, aging, grace =
  tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]),
  tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[10])
local sent, OPERATIONS = tonumber(ARGV[11]), 12

local clock = call('TIME')
local micros = clock[1] * 1e6 + clock[2]
local now = math.floor(micros / 1000)
-- A batch that comes late shows that Redis has stalled, and that renewals may be waiting behind it.
grace = now - sent > lease / 3 and lease or grace

local stored = call('HMGET', META, 'format', 'counts')
if stored[1] and stored[1] ~= FORMAT then
  return redis.error_reply('FORMAT the data is in format ' .. stored[1] .. ', and this version reads ' .. FORMAT)
end
-- A full Redis refuses a script's first write unless it is a removal, and no later one. So the backlog can drain.
local probe = redis.pcall('HSETNX', META, 'format', FORMAT)
local is_out_of_memory = type(probe) == 'table'
if is_out_of_memory then
  if sub(probe.err, 1, 3) ~= 'OOM' then
    return probe
  end
  call('HDEL', META, 'nothing')
end
local counts = stored[2] and unpack_all(stored[2])
  or { sequence = 0, records = 0, kept_bytes = 0, jobs = 0, ready = 0, leased = 0, queued_bytes = 0, dead_bytes = 0 }

local operations, has_written, has_enlisted, NOTHING = {}, false, false, {}
-- Whether jobs have become ready, the time until something falls due, and then each id that has ended, with its
-- output if that is short.
local announcement = { '', '' }
-- A member of EXPIRY or KEPT is any number of ids, end to end. These become one.
local ended_for_good = {}

local text = remembered(function(number) return format('%.0f', number) end)

-- A copy with these changes, in which `false` removes a field.
local function with(record, changed)
  local copy = {}
  for name, value in pairs(record) do
    copy[name] = value
  end
  for name, value in pairs(changed) do
    copy[name] = value or nil
  end
  return copy
end

local function ids_in(member)
  local ids = {}
  for first = 1, #member, 16 do
    ids[#ids + 1] = sub(member, first, first + 15)
  end
  prefetch(RECORDS, ids)
  return ids
end

local function put(id, record)
  has_written = true
  if not read(RECORDS, id) then
    counts.records = counts.records + 1
  end
  write(RECORDS, id, record)
end

local function drop_outcome(id)
  local record, value = read(RECORDS, id), known[VALUES][id]
  if record and record.ended then
    has_written = true
    counts.kept_bytes = counts.kept_bytes - (value == nil and call('HSTRLEN', VALUES, id) or #(value or ''))
    write(VALUES, id, false)
  end
end

local function forget(id)
  has_written = true
  drop_outcome(id)
  counts.records = counts.records - (read(RECORDS, id) and 1 or 0)
  write(RECORDS, id, false)
  write(EXPIRY, id, false)
  write(KEPT, id, false)
end

local function get(id)
  local record = read(RECORDS, id)
  if record and record.expires and record.expires <= now then
    forget(id)
    return false
  end
  return record
end

local function announce(id, output)
  local last = #announcement
  announcement[last + 1], announcement[last + 2] = id, output and #output <= LONGEST_PACKED and output or ''
end

local plain_ending = remembered(function(fingerprint)
  return { ended = true, fingerprint = fingerprint, expires = now + ttl }
end)

local function list_ended(member)
  write(EXPIRY, member, text[now + ttl])
  write(KEPT, member, text[micros])
end

-- An `ending` has a `code` in place of an `envelope` if it was decided here. If it `frees` the key, the next
-- claim takes the record's place. Without one, nothing can replace the record before it expires.
local function settle(id, record, ending, envelope)
  local kept = envelope and #envelope <= most_kept and envelope or false
  counts.kept_bytes = counts.kept_bytes + (kept and #kept or 0)
  write(VALUES, id, kept)
  if ending then
    put(id, with(plain_ending[record.fingerprint], ending))
    list_ended(id)
    return announce(id)
  end
  if record.expires then
    write(EXPIRY, id, false)
  end
  put(id, plain_ending[record.fingerprint])
  ended_for_good[#ended_for_good + 1] = id
  announce(id, kept)
end

local function forget_expired(most)
  while most > 0 do
    local members = query('ZRANGE', EXPIRY, 0, text[now], 'BYSCORE', 'LIMIT', 0, 8)
    for _, member in ipairs(members) do
      for _, id in ipairs(ids_in(member)) do
        get(id)
      end
      write(EXPIRY, member, false)
      write(KEPT, member, false)
      most = most - #member / 16
    end
    most = #members < 8 and 0 or most
  end
end

local function drop_oldest_outcomes(most)
  while counts.kept_bytes > most_kept and most > 0 do
    local member = query('ZRANGE', KEPT, 0, 0)[1]
    if not member then
      return
    end
    most = most - #member / 16
    for _, id in ipairs(ids_in(member)) do
      if counts.kept_bytes <= most_kept then
        return
      end
      drop_outcome(id)
    end
    write(KEPT, member, false)
  end
end

-- Whether a key's lease has lapsed. A replica that has just reconnected gives others time to as well.
local function has_lapsed(record)
  return record.lease <= now and grace == 0
end

-- The refusal, if there is none.
local function no_room_for_a_record()
  return is_out_of_memory and { 'out_of_memory' } or counts.records >= most_keys and { 'ledger_full' }
end

local JOB_UNDER_WAY = { 'held', '' }

-- What has become of a record. If it is still under way, its end will be announced.
local function look(id, record)
  if record.kind then
    return JOB_UNDER_WAY
  elseif record.ended then
    return { 'ended', record.code or '', record.started and '1' or '', field(read(VALUES, id) or '') }
  elseif has_lapsed(record) then
    return { 'ended', record.started and 'outcome_unknown' or 'cancelled', record.started and '1' or '', '' }
  end
  return { 'held', text[max(record.lease - now, grace)] }
end

-- The record that stands in the way of a new claim or job, if any.
local function taken(id)
  local record = get(id)
  if record and (record.frees or not record.ended and not record.kind and not record.started and has_lapsed(record)) then
    forget(id)
    return false
  end
  return record
end

local function owned(id, token)
  local record = get(id)
  return record and record.token == token and record
end

function operations.look()
  return function(id)
    local record = get(id)
    return record and look(id, record) or { 'unknown' }
  end
end

