-- Idempotency keys that a replica claims for a job or a request of its own.

local function extend(id, record, starts)
  put(id, with(record, { lease = now + lease, expires = now + lease + ttl, started = record.started or starts ~= '' }))
  write(EXPIRY, id, text[now + lease + ttl])
end

function operations.claim(fingerprint, token, starts)
  return function(id)
    local record = taken(id)
    if record then
      return record.fingerprint == fingerprint and look(id, record) or { 'reused' }
    elseif no_room_for_a_record() then
      return no_room_for_a_record()
    end
    extend(id, { fingerprint = fingerprint, token = token }, starts)
    return { 'granted' }
  end
end

function operations.settle(token)
  return function(id, envelope)
    local record = owned(id, token)
    if record then
      settle(id, record, nil, envelope)
    end
  end
end

function operations.release(token)
  return function(id)
    if owned(id, token) then
      forget(id)
      announce(id)
    end
  end
end

function operations.forget()
  return function(id)
    if (get(id) or NOTHING).ended then
      forget(id)
    end
  end
end

