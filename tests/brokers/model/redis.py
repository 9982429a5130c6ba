"""Redis, as the state machine needs a store: on a clock that it sets, and with a fault to find."""

from contextlib import closing
from functools import cache
from hashlib import sha1

from redis import Redis

from duto.brokers.stores.redis import RedisStore, client

# The server uses its own clock for TIME, for a key's expiry, and for the id of a stream's entry.
ON_THE_TEST_CLOCK = """
local test_time = redis.call('GET', prefix .. 'test_time')
local function call(name, ...)
  if name == 'TIME' then return { test_time, 0 } end
  local key, value, option, last = ...
  if name == 'XADD' then return redis.call(name, key, test_time .. '000-*', option, last) end
  if name == 'SET' and option == 'EX' then
    redis.call('ZADD', prefix .. 'test_expiries', test_time + last, key)
    return redis.call(name, key, value)
  end
  return redis.call(name, ...)
end
"""


class Subject:
    def __init__(self, server, monkeypatch):
        self._server = server
        self._monkeypatch = monkeypatch
        self._prefix = None
        self._edit_script("local call = redis.call", ON_THE_TEST_CLOCK)

    def reset(self):
        """Begin an empty store."""
        with self._admin() as admin:
            for key in admin.keys(f"{self._prefix}*") if self._prefix else ():
                admin.unlink(key)
        self._url = self._server.new_url()
        self._prefix = self._url.rpartition("=")[2] + ":"

    def open(self):
        """Another connection to it."""
        return RedisStore(self._url, create=True)

    def set_time(self, now):
        expiries = f"{self._prefix}test_expiries"
        with self._admin() as admin:
            admin.set(f"{self._prefix}test_time", int(now))
            if expired := admin.zrangebyscore(expiries, 0, now):
                admin.unlink(*expired)
                admin.zrem(expiries, *expired)

    def lanes(self, pipe):
        with self._admin() as admin:
            return admin.hlen(f"{self._prefix}pipe:{pipe}:lanes")

    def plant_fault(self):
        """Recovery gives no strike to the messages of a runner that died."""
        self._edit_script("marks.strikes + 1", "marks.strikes")

    def _admin(self):
        return closing(Redis("127.0.0.1", self._server.port))

    def _edit_script(self, old, new):
        original = client.script

        @cache
        def edited(access):
            source, _ = original(access)
            assert source.count(old.encode()) == 1
            source = source.replace(old.encode(), new.encode())
            return source, sha1(source).hexdigest()

        self._monkeypatch.setattr(client, "script", edited)
