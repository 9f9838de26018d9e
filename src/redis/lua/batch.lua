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
  return function()
    replicas()
    has_written = true
    call('HSET', REPLICAS, replica, label)
  end
end

function operations.overview()
  return function()
    local figures = { counts.ready, counts.jobs - counts.leased - counts.ready, counts.leased, query('ZCARD', DEAD), counts.records }
    for index, figure in ipairs(figures) do
      figures[index] = text[figure]
    end
    for _, label in ipairs(replicas()) do
      figures[#figures + 1] = label
    end
    return figures
  end
end

-- Whatever has fallen due, in bounded steps, and then the operations. Each is its name and terms, its id and its value.
local STEP = 500
forget_expired(STEP)
attend_to_what_is_due(STEP)

local batch, ids, outcomes_wanted, LOOK = unpack_all(ARGV[OPERATIONS]), {}, {}, pack('look')
for index = 1, #batch / 3 do
  ids[index] = batch[3 * index - 1]
end
prefetch(RECORDS, ids)
for index = 1, #ids do
  if batch[3 * index - 2] == LOOK and (read(RECORDS, ids[index]) or NOTHING).ended then
    outcomes_wanted[#outcomes_wanted + 1] = ids[index]
  end
end
prefetch(VALUES, outcomes_wanted)

local function prepare(name, ...)
  return operations[name](...)
end
local prepared, replies = remembered(function(terms) return prepare(unpack_all(terms)) end), { NOTHING }
for index = 1, #ids do
  local value = batch[3 * index]
  value = type(value) == 'number' and ARGV[OPERATIONS + value] or value
  replies[index + 1] = prepared[batch[3 * index - 2]](ids[index], value) or NOTHING
end

if ended_for_good[1] then
  list_ended(table.concat(ended_for_good))
end
drop_oldest_outcomes(4 * STEP)
for _, key in ipairs(KEYS) do
  flush(key)
end
if has_written then
  call('HSET', META, 'format', FORMAT, 'counts', pack(counts))
end
local next_due = call('ZRANGE', DUE, 0, 0, 'WITHSCORES')[2]
announcement[1], announcement[2] = has_enlisted and counts.ready > 0 and '1' or '', next_due and text[max(next_due - now, 0)] or ''
if has_enlisted or announcement[3] then
  call('PUBLISH', channel, pack(announcement))
end
replies[1] = { announcement[2], text[now] }
reply[1] = pack(replies)
return reply
