
-- A replica is there for as long as it listens on a channel of its own, which takes no heartbeat.
local function replicas()
  local present, all = {}, call('HGETALL', REPLICAS)
  for index = 1, #all, 2 do
    if call('PUBSUB', 'NUMSUB', channel .. ':' .. all[index])[2] > 0 then
      present[#present + 1] = all[index + 1]
    else
      call('HDEL', REPLICAS, all[index])
    end
  end
  return present
end

function operations.join(replica, label)
  replicas()
  has_written = true
  call('HSET', REPLICAS, replica, label)
  return {}
end

function operations.overview()
  local ready = query('ZCARD', READY)
  local figures = { ready, counts.jobs - counts.leased - ready, counts.leased, query('ZCARD', DEAD), counts.records }
  for index, figure in ipairs(figures) do
    figures[index] = text(figure)
  end
  for _, label in ipairs(replicas()) do
    figures[#figures + 1] = label
  end
  return figures
end

-- Whatever has fallen due, in bounded steps, and then each operation: its name and its arguments,
-- of which the first is mostly an id.
local STEP = 500
for _, id in ipairs(query('ZRANGE', EXPIRY, 0, text(now), 'BYSCORE', 'LIMIT', 0, STEP)) do
  forget(id)
end
for _, id in ipairs(query('ZRANGE', DUE, 0, text(now), 'BYSCORE', 'LIMIT', 0, STEP)) do
  attend(id)
end

local batch, ids, replies = unpack_record(ARGV[OPERATIONS]), {}, { {} }
for _, operation in ipairs(batch) do
  ids[#ids + 1] = operation[2]
end
prefetch(RECORDS, ids)
for index, operation in ipairs(batch) do
  replies[index + 1] = operations[operation[1]](unpack(operation, 2))
end
for _, key in ipairs(KEYS) do
  flush(key)
end

if has_written then
  local fields = { 'format', FORMAT }
  for _, name in ipairs(COUNTS) do
    fields[#fields + 1] = name
    fields[#fields + 1] = text(counts[name])
  end
  call('HSET', META, unpack(fields))
end
if has_work or #changed_ids > 0 then
  call('PUBLISH', channel, (has_work and 'w' or '-') .. table.concat(changed_ids))
end
-- The first reply says how long it is until something next falls due.
local next_due = query('ZRANGE', DUE, 0, 0, 'WITHSCORES')[2]
replies[1][1] = next_due and text(max(next_due - now, 0))
return pack(replies)
