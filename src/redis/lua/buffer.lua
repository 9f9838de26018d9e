-- One call applies a batch of operations at once. A command costs far more than its arguments, so this part
-- gathers the batch's reads and writes into a few commands for each key.

local META, RECORDS, VALUES, EXPIRY, KEPT, READY, RUNS, LEASES, DUE, DEAD, DEAD_RECORDS, REPLICAS = unpack(KEYS)
local call, pack, unpack_all, unpack, pairs, ipairs = redis.call, cmsgpack.pack, cmsgpack.unpack, unpack, pairs, ipairs
local format, sub, min, max, tonumber, type = string.format, string.sub, math.min, math.max, tonumber, type

local IS_SORTED_SET = { [EXPIRY] = true, [KEPT] = true, [READY] = true, [DUE] = true, [DEAD] = true }
-- Lua's stack holds 8,000 values.
local MOST_ARGUMENTS = 4000

-- A table that has `make(key)` under each key, made when it is first asked for.
local function remembered(make)
  return setmetatable({}, {
    __index = function(made, key)
      made[key] = make(key)
      return made[key]
    end,
  })
end

-- Jobs that were stored together have equal records, which are packed and unpacked once for all of them.
local packed, unpacked = remembered(pack), remembered(unpack_all)

-- By key and then by member. `false` stands for none.
local known, changes = remembered(function() return {} end), remembered(function() return {} end)

local function write(key, member, value)
  known[key][member], changes[key][member] = value, value
end

local function call_in_parts(command, key, arguments)
  for first = 1, #arguments, MOST_ARGUMENTS do
    call(command, key, unpack(arguments, first, min(first + MOST_ARGUMENTS - 1, #arguments)))
  end
end

local function flush(key)
  if not rawget(changes, key) then
    return
  end
  local added, length, removed, is_sorted = {}, 0, {}, IS_SORTED_SET[key]
  for member, value in pairs(changes[key]) do
    if not value then
      removed[#removed + 1] = member
    elseif is_sorted then
      added[length + 1], added[length + 2], length = value, member, length + 2
    else
      added[length + 1], added[length + 2], length = member, type(value) == 'table' and packed[value] or value, length + 2
    end
  end
  changes[key] = nil
  call_in_parts(is_sorted and 'ZADD' or 'HSET', key, added)
  call_in_parts(is_sorted and 'ZREM' or 'HDEL', key, removed)
end

local function query(command, key, ...)
  flush(key)
  return call(command, key, ...)
end

local function prefetch(key, members)
  local values, is_record, is_run = known[key], key == RECORDS, key == RUNS
  for first = 1, #members, MOST_ARGUMENTS do
    local found = call('HMGET', key, unpack(members, first, min(first + MOST_ARGUMENTS - 1, #members)))
    for index = 1, #found do
      local member, value = members[first + index - 1], found[index]
      if values[member] == nil then
        values[member] = value and (is_record and unpacked[value] or is_run and unpack_all(value)) or value
      end
    end
  end
end

local function read(key, member)
  local value = known[key][member]
  if value == nil then
    prefetch(key, { member })
    return known[key][member]
  end
  return value
end

-- Lua copies and hashes every string that it makes, so a long one crosses beside the MessagePack, which has its index.
local LONGEST_PACKED = 1024
local reply = { false }

local function field(value)
  if #value <= LONGEST_PACKED then
    return value
  end
  reply[#reply + 1] = value
  return #reply - 1
end

