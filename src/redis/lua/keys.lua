
-- Idempotency keys that a replica claims for a job or a request of its own.

local function extend(id, record)
  record.lease = now + lease
  put_until(id, record, record.lease + ttl)
end

function operations.claim(id, fingerprint, token, started)
  local record = taken(id)
  if record then
    return record.fingerprint == fingerprint and look(id, record) or { 'reused' }
  elseif not has_room_for_a_record() then
    return { 'ledger_full' }
  end
  extend(id, { fingerprint = fingerprint, token = token, started = started ~= '' or nil })
  return { 'granted' }
end

function operations.settle(id, token, envelope)
  local record = owned(id, token)
  if record then
    settle(id, record, {}, envelope)
  end
  return {}
end

function operations.release(id, token)
  local record = owned(id, token)
  if record then
    forget(id)
    announce(id)
  end
  return {}
end
