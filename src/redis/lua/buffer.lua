-- One call applies a batch of operations at once. A command costs far more than its arguments, so this part
-- gathers the batch's reads and writes into a few commands for each key.

local META, RECORDS, OUTCOMES, EXPIRY, KEPT, PAYLOADS, READY, DUE, DEAD, DEAD_RECORDS, REPLICAS = unpack(KEYS)
local call, pack, unpack_record, unpack, pairs, ipairs = redis.call, cmsgpack.pack, cmsgpack.unpack, unpack, pairs, ipairs
local format, sub, min, max, tonumber = string.format, string.sub, math.min, math.max, tonumber

local IS_SORTED_SET = { [EXPIRY] = true, [KEPT] = true, [READY] = true, [DUE] = true, [DEAD] = true }
-- Lua's stack holds 8,000 values.
local MOST_ARGUMENTS = 4000

-- By key and then by member. `false` stands for none.
local known, changes = {}, {}
for _, key in ipairs(KEYS) do
  known[key], changes[key] = {}, {}
end

local function write(key, member, value)
  known[key][member], changes[key][member] = value, value
end

local function call_in_parts(command, key, arguments)
  for first = 1, #arguments, MOST_ARGUMENTS do
    call(command, key, unpack(arguments, first, min(first + MOST_ARGUMENTS - 1, #arguments)))
  end
end

local function flush(key)
  local added, length, removed, is_sorted = {}, 0, {}, IS_SORTED_SET[key]
  for member, value in pairs(changes[key]) do
    if not value then
      removed[#removed + 1] = member
    elseif is_sorted then
      added[length + 1], added[length + 2], length = value, member, length + 2
    else
      added[length + 1], added[length + 2], length = member, type(value) == 'table' and pack(value) or value, length + 2
    end
  end
  changes[key] = {}
  call_in_parts(is_sorted and 'ZADD' or 'HSET', key, added)
  call_in_parts(is_sorted and 'ZREM' or 'HDEL', key, removed)
end

local function query(command, key, ...)
  flush(key)
  return call(command, key, ...)
end

local function prefetch(key, members)
  local values = known[key]
  for first = 1, #members, MOST_ARGUMENTS do
    for index, value in ipairs(call('HMGET', key, unpack(members, first, min(first + MOST_ARGUMENTS - 1, #members)))) do
      local member = members[first + index - 1]
      if values[member] == nil then
        values[member] = value and key == RECORDS and unpack_record(value) or value
      end
    end
  end
end

local function read(key, member)
  if known[key][member] == nil then
    prefetch(key, { member })
  end
  return known[key][member]
end
