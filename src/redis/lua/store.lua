
-- Records.
--
-- An id has one record. It is a key that a replica has claimed, or a durable job (it has a `kind`),
-- or either of those once it has `ended`. Times are milliseconds on Redis's own clock.

local FORMAT = '1'

local channel = ARGV[1]
local lease, ttl, most_keys, most_kept, capacity, most_queued, most_dead, aging, grace =
  tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]),
  tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[10])
local OPERATIONS = 11

local clock = call('TIME')
local micros = clock[1] * 1e6 + clock[2]
local now = math.floor(micros / 1000)

local COUNTS = { 'sequence', 'records', 'kept_bytes', 'jobs', 'leased', 'queued_bytes', 'dead_bytes' }
local stored = call('HMGET', META, 'format', unpack(COUNTS))
if stored[1] and stored[1] ~= FORMAT then
  return redis.error_reply('FORMAT the data is in format ' .. stored[1] .. ', and this version reads ' .. FORMAT)
end
local counts = {}
for index, name in ipairs(COUNTS) do
  counts[name] = tonumber(stored[index + 1]) or 0
end

local operations, changed_ids, has_work, has_written = {}, {}, false, false

local texts = {}
local function text(number)
  texts[number] = texts[number] or format('%.0f', number)
  return texts[number]
end

local function put(id, record)
  has_written = true
  counts.records = counts.records + (read(RECORDS, id) and 0 or 1)
  write(RECORDS, id, record)
end

local function drop_outcome(id)
  local unwritten = changes[OUTCOMES][id]
  counts.kept_bytes = counts.kept_bytes - (unwritten == nil and call('HSTRLEN', OUTCOMES, id) or #(unwritten or ''))
  write(OUTCOMES, id, false)
  write(KEPT, id, false)
end

local function forget(id)
  has_written = true
  drop_outcome(id)
  counts.records = counts.records - (read(RECORDS, id) and 1 or 0)
  write(RECORDS, id, false)
  write(EXPIRY, id, false)
end

local function get(id)
  local record = read(RECORDS, id)
  if record and record.expires and record.expires <= now then
    forget(id)
    return nil
  end
  return record or nil
end

local function put_until(id, record, time)
  record.expires = time
  put(id, record)
  write(EXPIRY, id, text(time))
end

local function announce(id)
  changed_ids[#changed_ids + 1] = id
end

-- `ending` has a `code` in place of an `envelope` if it was decided here. If it `frees` the key, the next
-- claim takes the record's place.
local function settle(id, record, ending, envelope)
  if envelope and #envelope <= most_kept then
    while counts.kept_bytes + #envelope > most_kept do
      drop_outcome(query('ZRANGE', KEPT, 0, 0)[1])
    end
    counts.kept_bytes = counts.kept_bytes + #envelope
    write(OUTCOMES, id, envelope)
    write(KEPT, id, text(micros))
  end
  ending.ended, ending.fingerprint = true, record.fingerprint
  put_until(id, ending, now + ttl)
  announce(id)
end

-- Whether the record's lease has lapsed. A replica that has just reconnected gives others time to as well.
local function has_lapsed(record)
  return record.lease <= now and grace == 0
end

local function has_room_for_a_record()
  return counts.records < most_keys
end

-- What has become of a record. If it is still under way, its end will be announced.
local function look(id, record)
  if record.ended then
    return { 'ended', record.code or '', record.started and '1' or '', read(OUTCOMES, id) or '' }
  elseif not record.kind and has_lapsed(record) then
    return { 'ended', record.started and 'outcome_unknown' or 'cancelled', record.started and '1' or '', '' }
  end
  return { 'held', record.kind and '' or text(max(record.lease - now, grace)) }
end

-- The record that stands in the way of a new claim or job, if any.
local function taken(id)
  local record = get(id)
  if record and (record.frees or not record.ended and not record.kind and not record.started and has_lapsed(record)) then
    forget(id)
    return nil
  end
  return record
end

local function owned(id, token)
  local record = get(id)
  return record and record.token == token and record
end

function operations.look(id)
  local record = get(id)
  return record and look(id, record) or { 'unknown' }
end
